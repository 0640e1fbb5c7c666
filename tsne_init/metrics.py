"""Measures how well an embedding preserves the local and global structure of the data."""

from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from tsne_init._affinity.affinities import Affinities
from tsne_init._affinity.on_devices import is_large_on_accelerator
from tsne_init._descent import plan
from tsne_init._forces import edges
from tsne_init._search import products
from tsne_init._search.dispatch import find_self_neighbors
from tsne_init._search.scaler import take_median_sample
from tsne_init._search.space import Metric, MetricSpace
from tsne_init._util import inputs, parallel, tracing
from tsne_init._util.inputs import Data, Matrix

__all__ = [
    "distance_correlation",
    "neighbor_preservation",
    "neighbor_preservation_samples",
    "tearing",
]

_MAX_EXACT_SAMPLES = 30_000
# Relative rounding errors within which two distances are tied, for float64 and float32 points.
_EXACT_TIE_TOLERANCE, _APPROXIMATE_TIE_TOLERANCE = 1e-13, 1e-5
_BATCH_ENTRIES = 2**19


def neighbor_preservation(
    x: Data,
    y: Data,
    k: int = 40,
    *,
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    include_self: bool = False,
    sample: int | None = None,
    seed: int = 0,
) -> float:
    """Returns the mean fraction of a sample's k nearest neighbors in `y` that are so in `x` too.

    The search is exact, and every tie at the k-th distance in `x` counts as a neighbor.

    Args:
      x: The data (n_samples, n_features).
      y: The embedding (n_samples, n_components).
      k: The number of neighbors.
      metric: The metric of `x`, as for `affinities`.
      metric_params: Keyword arguments for the metric.
      include_self: Whether a sample counts among its own k neighbors, as in smallvis.
      sample: Averages over this many random samples, in O(n_samples × sample) time; None for all.
      seed: Selects those samples.

    Returns:
      A fraction between 0 and 1; higher is better.

    Example:
      >>> import numpy as np, tsne_init
      >>> x = np.random.default_rng(0).normal(size=(100, 2))
      >>> tsne_init.metrics.neighbor_preservation(x, 3 * x[:, ::-1], k=10)
      1.0
    """
    x, y = _validate_pair(x, y)
    rows = _sample_rows(len(y), sample, seed)
    counts = _count_preserved(x, y, k, metric, metric_params, include_self, rows)
    return float(counts.mean() / k)


def neighbor_preservation_samples(
    x: Data,
    y: Data,
    k: int = 40,
    *,
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    include_self: bool = False,
    exact: bool | None = None,
) -> np.ndarray:
    """Returns each sample's term of `neighbor_preservation`, to show where an embedding is wrong.

    Args:
      x: The data (n_samples, n_features).
      y: The embedding (n_samples, n_components).
      k: The number of neighbors.
      metric: The metric of `x`, as for `affinities`.
      metric_params: Keyword arguments for the metric.
      include_self: Whether a sample counts among its own k neighbors.
      exact: True compares all pairs, in O(n_samples²) time. False takes each sample's k-th distance
        in `x` from the approximate search of `affinities`, which can only raise a score. None is
        True for up to 30,000 samples. Sparse data and other metrics than the four that `affinities`
        names are always exact.

    Returns:
      Fractions (n_samples,) between 0 and 1; higher is better.

    Example:
      >>> import numpy as np, tsne_init
      >>> x = np.random.default_rng(0).normal(size=(100, 5))
      >>> tsne_init.metrics.neighbor_preservation_samples(x, x[:, :2], k=10).shape
      (100,)
    """
    x, y = _validate_pair(x, y)
    is_exact = len(y) <= _MAX_EXACT_SAMPLES if exact is None else exact
    rows = np.arange(len(y)) if is_exact or sparse.issparse(x) else None
    return _count_preserved(x, y, k, metric, metric_params, include_self, rows) / k


def distance_correlation(
    x: Data,
    y: Data,
    *,
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    sample: int | None = 2000,
    seed: int = 0,
) -> float:
    """Returns Spearman's rank correlation between the pairwise distances in `x` and in `y`.

    Args:
      x: The data (n_samples, n_features).
      y: The embedding (n_samples, n_components).
      metric: The metric of `x`, as for `affinities`.
      metric_params: Keyword arguments for the metric.
      sample: Uses the pairs among this many random samples; None for all.
      seed: Selects those samples.

    Returns:
      A correlation between -1 and 1; higher is better.
    """
    from scipy.stats import spearmanr  # takes half a second to import

    x, y = _validate_pair(x, y)
    space, rows = _make_precise_space(x, metric, metric_params), _sample_rows(len(y), sample, seed)
    points = space.points[np.ix_(rows, rows)] if metric == "precomputed" else space.points[rows]
    subspace = MetricSpace(points, space.metric, space.metric_params)
    x_distances = subspace.compute_distance_block(points, points)
    y_distances = products.compute_squared_distances(y[rows], y[rows])
    is_pair = np.triu(np.ones(y_distances.shape, bool), 1)
    return float(spearmanr(x_distances[is_pair], y_distances[is_pair]).statistic)


def tearing(affinities: Affinities, y: Data) -> float:
    """Returns the sum of P over edges longer than a quarter of the embedding's RMS radius.

    It increases when neighbors are placed in separate clusters, and needs no labels. Its level
    depends on the data and its size, so compare it only between embeddings of the same P.

    Args:
      affinities: The affinity matrix P.
      y: The embedding (n_samples, n_components).

    Returns:
      A fraction between 0 and 1; lower is better.
    """
    y = inputs.as_embedding(y, affinities.n, None, "y").astype(np.float64)
    if is_large_on_accelerator(affinities):
        centered = _normalize_exactly(y).T.astype(np.float32)
        return float(jax.jit(edges.compute_long_edge_fraction)(affinities, centered))
    return float(edges.compute_long_edge_fraction(tracing.to_host(affinities), y.T.copy()))


def _count_preserved(
    x: Matrix,
    y: np.ndarray,
    k: int,
    metric: Metric,
    metric_params: dict[str, Any] | None,
    include_self: bool,
    rows: np.ndarray | None,
) -> np.ndarray:
    """Counts the preserved neighbors of `rows` exactly, or for None of all rows approximately."""
    inputs.check_integer("k", k, 1)
    if (other_count := k - include_self) >= len(y):
        raise ValueError(f"k must be less than n_samples = {len(y)}, got {k}")
    if other_count == 0:
        return np.ones(len(y))
    if rows is None and (space := MetricSpace.from_data(x, metric, metric_params)).is_fast:
        return _count_approximately(space, KDTree(y), other_count) + include_self
    space = _make_precise_space(x, metric, metric_params)
    rows = np.arange(len(y)) if rows is None else rows
    return _count_exactly(space, KDTree(y), other_count, rows) + include_self


def _count_exactly(space: MetricSpace, tree: KDTree, k: int, rows: np.ndarray) -> np.ndarray:
    norms = (
        products.compute_squared_norms(space.points) if space.uses_products else np.zeros(tree.n)
    )

    def count_batch(batch: np.ndarray, block: np.ndarray) -> np.ndarray:
        distances = np.take_along_axis(block, _query_neighbors(tree, batch, k), 1)
        block.partition(k - 1, axis=1)
        radii = block[:, k - 1] + _EXACT_TIE_TOLERANCE * (norms[batch] + abs(block[:, k - 1]))
        return (distances <= radii[:, None]).sum(1)

    return np.concatenate(space.map_distance_blocks(count_batch, rows))


def _count_approximately(space: MetricSpace, tree: KDTree, k: int) -> np.ndarray:
    points, counts = space.points, np.empty(tree.n, np.intp)
    on_device = plan.choose_search(space, k, None, is_auxiliary=True) == "devices"
    result = find_self_neighbors(space, k, "devices" if on_device else "cells")
    indices = np.asarray(result.neighbors.indices)

    def compute_distances(batch: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
        differences = points.take(neighbors, 0)
        differences -= points[batch, None]
        return (
            np.vecdot(differences, differences) if space.uses_products else abs(differences).sum(2)
        )

    def count_batch(positions: slice) -> None:
        batch = tree.indices[positions]  # in the tree's order, queries share cached nodes
        radii = compute_distances(batch, indices[batch]).max(1, keepdims=True)
        distances = compute_distances(batch, _query_neighbors(tree, batch, k))
        counts[batch] = (distances <= radii * (1 + _APPROXIMATE_TIE_TOLERANCE)).sum(1)

    batch_size = _BATCH_ENTRIES // (k * points.shape[1])
    parallel.map_threaded(count_batch, parallel.make_slices(tree.n, batch_size))
    return counts


def _query_neighbors(tree: KDTree, rows: np.ndarray, k: int) -> np.ndarray:
    """Returns the neighbors (n_rows, k) of the tree's own points, excluding themselves."""
    indices = tree.query(tree.data[rows], k + 1)[1]
    is_self = indices == rows[:, None]
    is_self[~is_self.any(1), -1] = True  # among duplicates, a point may not find itself
    return indices[~is_self].reshape(len(rows), k)


def _validate_pair(x: Data, y: Data) -> tuple[Matrix, np.ndarray]:
    data, embedding = inputs.as_matrix(x), inputs.to_dense(inputs.as_matrix(y, "y"))
    if data.shape[0] != len(embedding):
        raise ValueError(f"x has {data.shape[0]} rows, but y has {len(embedding)}")
    return data, _normalize_exactly(embedding)


def _make_precise_space(x: Matrix, metric: Metric, params: dict[str, Any] | None) -> MetricSpace:
    is_euclidean = metric in ("euclidean", "l2") and not params
    x = _normalize_exactly(x) if is_euclidean else x
    return MetricSpace.from_data(x, metric, params, precise=True)


def _normalize_exactly(x: Matrix) -> Matrix:
    """Shifts by values of the data and scales by a power of 2, which preserves ties."""
    if not sparse.issparse(x):
        x = x - np.quantile(take_median_sample(x), 0.5, axis=0, method="lower").astype(np.float64)
    return x * 2.0 ** -float(np.frexp(max(x.max(), -x.min()))[1])


def _sample_rows(n_samples: int, sample: int | None, seed: int) -> np.ndarray:
    if sample is not None:
        inputs.check_integer("sample", sample, 2)
    if sample is None or sample >= n_samples:
        return np.arange(n_samples)
    return np.random.default_rng(seed).choice(n_samples, sample, replace=False)
