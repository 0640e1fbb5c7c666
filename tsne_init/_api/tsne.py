"""The whole of t-SNE in one call."""

from collections.abc import Sequence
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


def tsne(
    x: Data | Affinities,
    *,
    n_components: int = 2,
    perplexity: float | Sequence[float] = 30.0,
    init: Init = "auto",
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    affinities: Affinities | None = None,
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
) -> TSNEResult:
    """Embeds the samples in `x` with t-SNE: `affinities`, then an initialization, then `descend`.

    Args:
      x: The data (n_samples, n_features), dense or sparse; distances (n_samples, n_samples) for
        `metric="precomputed"`; or, without features, the affinity matrix P as an `Affinities`.
      n_components: The number of dimensions of the embedding.
      perplexity: The effective number of neighbors of a sample. For several values, their
        affinity matrices are averaged.
      init: The initialization: a name in `tsne_init.init`, an array (n_samples, n_components),
        an earlier result, or a function `(key, x, affinities, n_components) -> array`.
      metric: "euclidean", "cosine", "correlation", "manhattan", "precomputed", or any metric of
        scikit-learn's `pairwise_distances`.
      metric_params: Keyword arguments for the metric.
      affinities: A precomputed P for the samples in `x`, which is then used only by the
        initialization. `perplexity` and `metric` are ignored.
      method: "exact" for a dense P and a repulsion over all pairs, "fft" for a repulsion
        interpolated on a grid, or "auto" for the faster one on a sparse P.
      learning_rate: "auto" for the default schedule, or a number for the classic one.
      max_iter: The exact number of iterations. None runs until the stopping criterion holds, or
        for 1,000 iterations with a numeric `learning_rate` or an `optimizer`.
      early_exaggeration: The factor on P in the first iterations. None is 12, or 4 to 6 for a
        pre-optimized initialization.
      exaggeration_iter: The number of those iterations; None chooses it by the initialization.
        Below 160, the default schedule anneals the factor around that iteration.
      late_exaggeration: The factor on P afterwards. Larger values give tighter clusters.
      dof: The degrees of freedom of the kernel (1 + d² / dof)^(−(dof + 1) / 2). Smaller values
        separate finer clusters.
      alpha: Instead of `dof`, selects the kernel (1 + d² / alpha)^(−alpha), whose tails can be
        heavier still. It is openTSNE's `dof`.
      restarts: The number of runs, of which the one with the lowest KL divergence is returned.
        Each has its own key; a deterministic initialization is jittered after the first run.
      optimizer: Any Optax transformation, instead of `delta_bar_delta`. Line searches get
        `value`, `grad` and `value_fn`.
      seed: A non-negative integer or a JAX PRNG key.
      callback: Called with the current result every `check_every` iterations, and at the end.
        Returning True stops the run.
      check_every: The interval at which the KL divergence is computed, in iterations.
      record_every: The interval at which the embedding is recorded for `animate`, in iterations.
      mesh: The devices over which to shard the work.
      progress: Whether to show a progress bar. None shows one for long runs in a terminal or
        notebook.

    Returns:
      The embedding, with everything that `descend` needs to resume the run.

    Example:
      >>> import numpy as np, tsne_init
      >>> result = tsne_init.tsne(np.random.default_rng(0).normal(size=(200, 10)))
      >>> result.embedding.shape, result.converged
      ((200, 2), True)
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
    return pipeline.run_tsne(x, affinities, options)
