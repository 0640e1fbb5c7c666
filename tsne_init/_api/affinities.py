"""The first stage of t-SNE: the affinity matrix P."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.settings import METHODS, Method
from tsne_init._run.affinities import build_affinities
from tsne_init._search.space import Metric
from tsne_init._util import devices, inputs
from tsne_init._util.inputs import Data
from tsne_init._util.progress import SEARCH_WEIGHT, open_bar


def affinities(
    x: Data,
    perplexity: float | Sequence[float] = 30.0,
    *,
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    method: Method = "auto",
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Affinities:
    """Computes the affinity matrix P: Gaussian neighbor probabilities, symmetrized.

    Args:
      x: The data (n_samples, n_features): an array, a table or a sparse matrix. For
        `metric="precomputed"`, distances (n_samples, n_samples), dense or as a sparse neighbor
        graph.
      perplexity: The effective number of neighbors. For several values, their P are averaged.
      metric: "euclidean", "cosine", "correlation", "manhattan" or "precomputed". Any other metric
        of scikit-learn's `pairwise_distances` is evaluated on all pairs.
      metric_params: Keyword arguments for such a metric.
      method: "exact" gives a dense P. Otherwise each sample has 3 × perplexity neighbors.
      mesh: The devices to shard the neighbor search over.
      progress: Whether to show a progress bar; None shows one for long runs in a terminal or
        notebook.

    Returns:
      P, with the measured recall of the neighbor search.

    Example:
      >>> import numpy as np, tsne_init
      >>> p = tsne_init.affinities(np.random.default_rng(0).normal(size=(100, 5)), 10)
      >>> print(f"{p.degrees().sum():.3f}")
      1.000
    """
    inputs.check_choice("method", method, METHODS)
    with open_bar(SEARCH_WEIGHT, progress):
        x, mesh = inputs.as_matrix(x), devices.flatten_mesh(mesh)
        return build_affinities(x, perplexity, metric, metric_params, method, mesh)[0]
