"""Times the exact method, spectral initialization, transform and 3-D output against baselines."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import openTSNE
import sklearn.manifold
from sklearn.neighbors import KNeighborsClassifier
from tqdm.auto import tqdm

import tsne_init
from experiments import _cli, datasets
from experiments._timing import time_call
from experiments.benchmarks.tsne import fit_in_subprocess, load_features
from tsne_init.metrics import neighbor_preservation


class Measurement(NamedTuple):
    seconds: float
    baseline_seconds: float
    quality: str = ""


def measure_exact_iteration(x: np.ndarray, labels: np.ndarray) -> Measurement:
    """Times one iteration, excluding the setup."""
    iteration_count = 200
    affinities = tsne_init.affinities(x, 40, method="exact")
    y = tsne_init.init.spca(jax.random.key(0), x, affinities, 2)
    descend = functools.partial(tsne_init.descend, affinities, y, learning_rate=100, method="exact")
    descend(max_iter=1)  # compiles
    seconds, result = time_call(lambda: descend(max_iter=iteration_count))
    # scikit-learn's estimator runs at least 250 iterations, so time the function that each calls.
    condensed = np.asarray(affinities.weights, float)[np.triu_indices(len(x), 1)]
    compute_gradient = functools.partial(
        sklearn.manifold._t_sne._kl_divergence, y.ravel(), condensed, 1, len(x), 2
    )
    baseline_runs = [time_call(lambda: compute_gradient(compute_error=False)) for _ in range(3)]
    return Measurement(seconds / result.n_iter, min(run[0] for run in baseline_runs))


def measure_3d_embedding(x: np.ndarray, labels: np.ndarray) -> Measurement:
    fits = [fit_in_subprocess(name, x, 1, n_components=3) for name in ("tsne_init", "openTSNE")]
    scores = [f"{neighbor_preservation(x, fit['embedding'], sample=5000):.4f}" for fit in fits]
    quality = "preservation at 40: " + " and ".join(scores)
    return Measurement(fits[0]["seconds"][0], fits[1]["seconds"][0], quality)


def measure_spectral_initialization(x: np.ndarray, labels: np.ndarray) -> Measurement:
    affinities, key = tsne_init.affinities(x), jax.random.key(0)
    matrix = affinities.to_scipy().astype(float)
    initializers = (
        lambda: tsne_init.init.laplacian(key, x, affinities, 2),
        lambda: openTSNE.initialization.spectral(matrix, random_state=0),
    )
    seconds = [[time_call(initialize)[0] for initialize in initializers] for _ in range(5)]
    return Measurement(*np.median(seconds, axis=0))


def measure_transform(x: np.ndarray, labels: np.ndarray) -> Measurement:
    """Maps the last fifth of the samples into openTSNE's embedding of the others."""
    split = len(x) * 4 // 5
    baseline = openTSNE.TSNE(n_jobs=-1, random_state=0).fit(x[:split])
    reference = np.array(baseline)  # a copy, because openTSNE's transform recenters its embedding
    seconds, y = time_call(lambda: tsne_init.Placer(x[:split], reference).transform(x[split:]))
    baseline_seconds, baseline_y = time_call(lambda: baseline.transform(x[split:]))
    accuracies = [
        KNeighborsClassifier(10).fit(train, labels[:split]).score(test, labels[split:])
        for train, test in ((reference, y), (baseline, baseline_y))
    ]
    quality = "10-NN accuracy: " + " and ".join(f"{accuracy:.4f}" for accuracy in accuracies)
    return Measurement(seconds, baseline_seconds, quality)


OPERATIONS = {  # with their numbers of samples
    "exact": (measure_exact_iteration, 6000),
    "spectral": (measure_spectral_initialization, 20_000),
    "transform": (measure_transform, 25_000),
    "3-D": (measure_3d_embedding, 20_000),
}


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    args = parser.parse_args(argv)
    cache, rows = _cli.ResultCache(args, f"tsne-features-jax{jax.__version__}"), []
    x = load_features("mnist50", args.data_dir)
    _, labels = datasets.load_labeled("mnist", args.data_dir)
    for name in tqdm(args.operations, disable=None):
        measure, n_samples = OPERATIONS[name]
        subset = slice(300 if args.quick else n_samples)
        compute = functools.partial(measure, x[subset], labels[subset])
        seconds, baseline_seconds, quality = cache.get_or_compute(name, compute)
        rows.append(
            {
                "operation": name,
                "tsne_init, s": f"{seconds:.3g}",
                "baseline, s": f"{baseline_seconds:.3g}",
                "speedup": f"{baseline_seconds / seconds:.1f}",
                "quality": quality,
            }
        )
    _cli.report_table(args, "tsne-features", rows)


if __name__ == "__main__":
    main()
