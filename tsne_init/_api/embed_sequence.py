"""Aligned embeddings of the same samples at several times."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.result import TSNEResult
from tsne_init._descent.settings import Method
from tsne_init._run import pipeline
from tsne_init._run.options import CHECK_EVERY, Callback, Init, Options
from tsne_init._search.space import Metric
from tsne_init._util.inputs import Data


def embed_sequence(
    xs: Iterable[Data | Affinities],
    *,
    n_components: int = 2,
    perplexity: float | Sequence[float] = 30.0,
    init: Init = "auto",
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    method: Method = "auto",
    learning_rate: float | str = "auto",
    max_iter: int | None = None,
    early_exaggeration: float | None = None,
    exaggeration_iter: int | None = None,
    late_exaggeration: float = 1.0,
    dof: float = 1.0,
    alpha: float | None = None,
    restarts: int = 1,
    optimizer: optax.GradientTransformation | None = None,
    seed: int | jax.Array = 0,
    callback: Callback | None = None,
    check_every: int = CHECK_EVERY,
    record_every: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> list[TSNEResult]:
    """Embeds the same samples at several times, such as a network's features after each epoch.

    Each run starts from the previous embedding. So clusters keep their positions where the data
    changes gradually, while each result fits its own data as well as a separate run would.

    Args:
      xs: The data at each time, as for `tsne`. Row i is the same sample at all times; the features
        may differ.
      n_components: As for `tsne`.
      perplexity: As for `tsne`.
      init: As for `tsne`, for the first time only.
      metric: As for `tsne`.
      metric_params: As for `tsne`.
      method: As for `tsne`.
      learning_rate: As for `tsne`.
      max_iter: As for `tsne`.
      early_exaggeration: As for `tsne`.
      exaggeration_iter: As for `tsne`.
      late_exaggeration: As for `tsne`.
      dof: As for `tsne`.
      alpha: As for `tsne`.
      restarts: As for `tsne`, for the first time only.
      optimizer: As for `tsne`.
      seed: As for `tsne`.
      callback: As for `tsne`.
      check_every: As for `tsne`.
      record_every: As for `tsne`.
      mesh: As for `tsne`.
      progress: As for `tsne`.

    Returns:
      One result for each time. `animate` plays the list.

    Example:
      >>> import numpy as np, tsne_init
      >>> x, drift = np.random.default_rng(0).normal(size=(2, 200, 10))
      >>> len(tsne_init.embed_sequence([x, x + 0.1 * drift, x + 0.2 * drift]))
      3
    """
    options = Options(
        n_components=n_components,
        perplexity=perplexity,
        init=init,
        metric=metric,
        metric_params=metric_params,
        method=method,
        learning_rate=learning_rate,
        max_iter=max_iter,
        early_exaggeration=early_exaggeration,
        exaggeration_iter=exaggeration_iter,
        late_exaggeration=late_exaggeration,
        dof=dof,
        alpha=alpha,
        restarts=restarts,
        optimizer=optimizer,
        seed=seed,
        callback=callback,
        check_every=check_every,
        record_every=record_every,
        mesh=mesh,
        progress=progress,
    )
    return pipeline.run_sequence(xs, options)
