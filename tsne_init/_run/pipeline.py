"""From data to a result: affinities, initialization, descent and restarts."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from tsne_init import init
from tsne_init._affinity.affinities import Affinities
from tsne_init._descent import plan
from tsne_init._descent.result import TSNEResult
from tsne_init._run.affinities import build_affinities
from tsne_init._run.driver import Descent
from tsne_init._run.options import Options
from tsne_init._run.precompile import precompile_programs
from tsne_init._util import inputs, progress
from tsne_init._util.inputs import Data, Matrix

RESTART_JITTER = 0.1  # relative to the standard deviation of a deterministic initialization


class Dataset(NamedTuple):
    """The validated data. At least one of `x` and `p` is not None."""

    x: Matrix | None  # features, or distances for `metric="precomputed"`
    p: Affinities | None
    search: plan.Search = "given"  # how the neighbors of P were found

    @property
    def n_samples(self) -> int:
        return self.p.n if self.p else self.x.shape[0]  # type: ignore[union-attr]


def run_tsne(x: Data | Affinities, affinities: Affinities | None, options: Options) -> TSNEResult:
    dataset = validate_dataset(x, affinities, options)
    init_fn = get_init_fn(dataset, options)
    with (
        progress.open_bar(estimate_work(dataset, options.restarts), options.progress),
        precompile_programs(None if dataset.p else dataset.x, options),
    ):
        return embed_dataset(add_affinities(dataset, options), init_fn, options)


def run_sequence(xs: Iterable[Data | Affinities], options: Options) -> list[TSNEResult]:
    datasets = _validate_sequence(xs, options)
    init_fn = get_init_fn(datasets[0], options)
    work = estimate_work(datasets[0], options.restarts)
    work += sum(estimate_work(dataset, 1) for dataset in datasets[1:])
    with progress.open_bar(work, options.progress):
        results = [embed_dataset(add_affinities(datasets[0], options), init_fn, options)]
        for dataset in datasets[1:]:
            _, p, search = add_affinities(dataset, options)
            assert p is not None
            results.append(Descent(p, options, search).start(results[-1].embedding, is_warm=True))
    return results


def validate_dataset(x: Data | Affinities, p: Affinities | None, options: Options) -> Dataset:
    """Validates the data, and raises if it is too large for the options."""
    if not isinstance(p, Affinities | None):
        raise TypeError(
            f"affinities must be an Affinities, got {type(p).__name__}. For a matrix, use "
            "Affinities.from_matrix"
        )
    if isinstance(x, Affinities) and p is not None:
        raise ValueError("x and affinities are both an Affinities; x must then be the features")
    dataset = Dataset(None, x) if isinstance(x, Affinities) else Dataset(inputs.as_matrix(x), p)
    if p is not None and (row_count := dataset.x.shape[0]) != p.n:  # type: ignore[union-attr]
        raise ValueError(f"x has {row_count} rows, but affinities is for {p.n} samples")
    if options.method == "exact":
        inputs.check_dense_fits(dataset.n_samples)
    is_dense = dataset.p is not None and dataset.p.is_dense
    plan.choose_grid_sizes(
        dataset.n_samples, options.n_components, options.method, is_dense=is_dense
    )
    return dataset


def get_init_fn(dataset: Dataset, options: Options) -> init.InitFn:
    """Returns `options.init` as a function, after checking that it suits the data."""
    if callable(options.init):
        return options.init
    if not isinstance(name := options.init, str):
        y0 = inputs.as_embedding(options.init, dataset.n_samples, options.n_components, "init")
        return lambda *_: y0
    if name in ("pca", "spca") and _get_features(dataset, options) is None:
        raise ValueError(
            f'init={name!r} requires features. Use init="auto", or call tsne(x, affinities=p)'
        )
    if _is_multilevel(name):
        return functools.partial(getattr(init, name), dof=options.dof, alpha=options.alpha)
    return init.STARTS[name]


def estimate_work(dataset: Dataset, descent_count: int) -> float:
    """Returns the total of the progress bar."""
    return progress.SEARCH_WEIGHT * (dataset.p is None) + progress.DESCENT_WEIGHT * descent_count


def add_affinities(dataset: Dataset, options: Options) -> Dataset:
    """Returns the data with its P, which is computed unless it was given."""
    if dataset.p is not None:
        return dataset
    p, search = build_affinities(
        dataset.x,
        perplexity=options.perplexity,
        metric=options.metric,
        metric_params=options.metric_params,
        method=options.method,
        mesh=options.mesh,
    )
    return Dataset(dataset.x, p, search)


def embed_dataset(dataset: Dataset, init_fn: init.InitFn, options: Options) -> TSNEResult:
    """Returns the best of `options.restarts` descents, for data that has its P."""
    p, features, key = dataset.p, _get_features(dataset, options), options.key
    assert p is not None
    descent = Descent(p, options, dataset.search)
    init_p = descent.resident_p if _is_multilevel(options.init) else p

    def initialize(key: jax.Array) -> np.ndarray:
        progress.update_bar(0, "initialization")
        y0 = init_fn(key, features, init_p, options.n_components)
        return inputs.as_embedding(y0, p.n, options.n_components, "the output of init")

    with descent.compile_in_background():
        first_y0 = initialize(key)
    best = descent.start(first_y0)
    kls = [best.kl_divergence]
    for restart in range(1, options.restarts):
        y0 = initialize(restart_key := jax.random.fold_in(key, restart))
        if np.array_equal(y0, first_y0):
            noise = init.random(restart_key, None, p, options.n_components) / init.INITIAL_STD
            y0 = y0 + RESTART_JITTER * y0.std(0) * noise
        result = descent.start(y0)
        kls.append(result.kl_divergence)
        best = min(best, result, key=lambda result: result.kl_divergence)
    source = best.source | {"seed": options.seed}
    return dataclasses.replace(best, restart_kls=tuple(kls), source=source)


def _validate_sequence(xs: Iterable[Data | Affinities], options: Options) -> list[Dataset]:
    if isinstance(xs, Mapping) or len(getattr(xs, "shape", ())) == 2:
        raise TypeError(
            f"xs must be a sequence with one data matrix for each time, got a {type(xs).__name__}"
        )
    datasets = []
    for index, x in enumerate(xs):
        try:
            datasets.append(validate_dataset(x, None, options))
        except (TypeError, ValueError) as error:
            raise type(error)(f"in xs[{index}]: {error}") from None
    sample_counts = [dataset.n_samples for dataset in datasets]
    if len(set(sample_counts)) != 1:
        raise ValueError(
            f"xs must hold the same samples at one or more times, got row counts {sample_counts}"
        )
    return datasets


def _is_multilevel(init_option: object) -> bool:
    return isinstance(init_option, str) and init_option in ("auto", "multilevel")


def _get_features(dataset: Dataset, options: Options) -> Matrix | None:
    return None if options.metric == "precomputed" else dataset.x
