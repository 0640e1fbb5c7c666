"""Embeds the same data from several initializations."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from tsne_init import metrics
from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.result import TSNEResult
from tsne_init._descent.settings import Method
from tsne_init._plot.comparison import Comparison
from tsne_init._run import pipeline
from tsne_init._run.options import CHECK_EVERY, Callback, Init, Options
from tsne_init._search.space import Metric
from tsne_init._util import inputs, tables
from tsne_init._util.inputs import Data
from tsne_init._util.progress import open_bar

DEFAULT_INITS = ("random", "pca", "spca", "laplacian", "normlaplacian")
MAX_SCORED_SAMPLES = 10_000


def compare_inits(
    x: Data,
    labels: Data | None = None,
    *,
    inits: Sequence[Init] | Mapping[str, Init] = DEFAULT_INITS,
    k: int = 40,
    n_components: int = 2,
    perplexity: float | Sequence[float] = 30.0,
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
) -> Comparison:
    """Embeds `x` from each initialization, on one P, and scores the results with `metrics`.

    Args:
      x: The data (n_samples, n_features).
      labels: A class or a value for each sample, for `Comparison.plot`.
      inits: Names and functions, or a mapping from a title to any value of `tsne`'s `init`.
      k: The number of neighbors whose preservation is scored, for up to 10,000 samples. At most
        n_samples / 2 are used.
      n_components: As for `tsne`.
      perplexity: As for `tsne`.
      metric: As for `tsne`, but not "precomputed". The scores use it too.
      metric_params: As for `tsne`.
      affinities: As for `tsne`.
      method: As for `tsne`.
      learning_rate: As for `tsne`.
      max_iter: As for `tsne`.
      early_exaggeration: As for `tsne`.
      exaggeration_iter: As for `tsne`.
      late_exaggeration: As for `tsne`.
      dof: As for `tsne`.
      alpha: As for `tsne`.
      restarts: As for `tsne`.
      optimizer: As for `tsne`.
      seed: As for `tsne`.
      callback: As for `tsne`.
      check_every: As for `tsne`.
      record_every: As for `tsne`.
      mesh: As for `tsne`.
      progress: As for `tsne`.

    Returns:
      The results and their scores.

    Example:
      >>> import numpy as np, tsne_init
      >>> x = np.random.default_rng(0).normal(size=(200, 10))
      >>> list(tsne_init.compare_inits(x, inits=["pca", "random"]).scores)
      ['pca', 'random']
    """
    options = Options(
        n_components=n_components,
        perplexity=perplexity,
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
    if metric == "precomputed" or isinstance(x, Affinities):
        raise ValueError("compare_inits requires features for its scores, but x is precomputed")
    dataset = pipeline.validate_dataset(x, affinities, options)
    inputs.check_integer("k", k, 1)
    if labels is not None:
        tables.read_column(labels, dataset.n_samples, "labels")
    init_fns = {
        title: pipeline.get_init_fn(dataset, dataclasses.replace(options, init=init))
        for title, init in _assign_titles(inits).items()
    }
    with open_bar(pipeline.estimate_work(dataset, len(init_fns) * restarts), progress):
        dataset = pipeline.add_affinities(dataset, options)
        results = {
            title: pipeline.embed_dataset(dataset, init_fn, options)
            for title, init_fn in init_fns.items()
        }
    k = min(k, dataset.n_samples // 2)
    scores = {title: _score_result(dataset.x, run, k, options) for title, run in results.items()}
    return Comparison(results, scores, labels)


def _score_result(x: Data, result: TSNEResult, k: int, options: Options) -> dict[str, float]:
    metric: dict[str, Any] = {"metric": options.metric, "metric_params": options.metric_params}
    return {
        "kl_divergence": result.kl_divergence,
        "neighbor_preservation": metrics.neighbor_preservation(
            x, result.embedding, k, sample=MAX_SCORED_SAMPLES, **metric
        ),
        "distance_correlation": metrics.distance_correlation(x, result.embedding, **metric),
        "tearing": metrics.tearing(result.affinities, result.embedding),
    }


def _assign_titles(inits: Sequence[Init] | Mapping[str, Init]) -> Mapping[str, Init]:
    if not len(inits):
        raise ValueError(f"inits must hold at least one initialization, got {inits!r}")
    if isinstance(inits, Mapping):
        return inits
    inits = [inits] if isinstance(inits, str) else inits
    names = [
        init if isinstance(init, str) else getattr(init, "__name__", "start") for init in inits
    ]
    return {
        name if names.count(name) == 1 else f"{name} {number}": init
        for number, (name, init) in enumerate(zip(names, inits, strict=True), 1)
    }
