"""Compares the time and quality of `tsne(x)`, at its defaults, with other t-SNE packages.

Each package runs in a new process, so the time includes neighbor search and compilation. An
interrupted run resumes from its cached results.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import joblib
import numpy as np
import pooch
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from tqdm.auto import tqdm

import tsne_init
from experiments import _cli, bert, datasets, synthetic
from experiments.benchmarks.tsne_fit import PACKAGES
from experiments.quality.measures import compute_exact_affinities
from tsne_init import metrics

DATASETS = [
    "cells", "s1k", "coil20", "mnist50:6000", "letter", "sentences", "tfidf", "mnist50", "mnist",
    "hierarchy:70000",
]  # fmt: skip
PACKAGES_WITHOUT_TIMEOUT = ("tsne_init", "openTSNE")  # openTSNE is the quality reference
PACKAGES_WITHOUT_WARMUP = ("openTSNE", "scikit-learn")
SPARSE_PACKAGES = ("tsne_init", "openTSNE", "scikit-learn")
MAX_SAMPLES_FOR_EXTRA_CALL = 10_000
MIN_WORDS_PER_LINE = 5

_embed_sentences = joblib.Memory(pooch.os_cache("tonga-optax"), verbose=0).cache(
    bert.embed_sentences
)


def load_features(dataset: str, data_dir: Path | None) -> Any:
    """Datasets are NAME or NAME:N_SAMPLES. mnist50 is MNIST's first 50 principal components.
    sentences and tfidf are lines of Shakespeare."""
    name, _, n_samples = dataset.partition(":")
    if name == "hierarchy":
        return synthetic.generate_hierarchy(int(n_samples))[0]
    subset = slice(int(n_samples) if n_samples else None)
    if name in ("sentences", "tfidf"):
        lines = dict.fromkeys(datasets.shakespeare(data_dir).splitlines())
        texts = [line for line in lines if len(line.split()) >= MIN_WORDS_PER_LINE][subset]
        if name == "sentences":
            return _embed_sentences(texts)
        return TfidfVectorizer(min_df=2).fit_transform(texts)
    x = datasets.load(name.removesuffix("50"), data_dir).x.astype(np.float32)
    x = PCA(50, random_state=0).fit_transform(x) if name.endswith("50") else x
    return x[subset]


def fit_in_subprocess(
    package: str, x: Any, call_count: int, timeout: float | None = None, **options: Any
) -> dict[str, Any]:
    """Returns the arrays that `tsne_fit.main` saves. Raises `subprocess.TimeoutExpired`."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = f"{directory}/x.pickle", f"{directory}/fit.npz"
        joblib.dump(x, input_path)
        arguments = [package, json.dumps(options), str(call_count), input_path, output_path]
        command = [sys.executable, "-m", "experiments.benchmarks.tsne_fit", *arguments]
        try:
            subprocess.run(command, timeout=timeout, capture_output=True, text=True, check=True)
        except subprocess.CalledProcessError as error:
            raise RuntimeError(f"{package} failed:\n{error.stderr}") from None
        with np.load(output_path) as archive:
            return dict(archive)


def score_embedding(x: Any, affinities: tsne_init.Affinities, y: np.ndarray) -> _cli.TableRow:
    return {
        f"preservation at {k}": f"{metrics.neighbor_preservation(x, y, k, sample=5000):.4f}"
        for k in (10, 40)
    } | {
        "distance correlation": f"{metrics.distance_correlation(x, y):.3f}",
        "tearing": f"{metrics.tearing(affinities, y):.3f}",
        "KL": f"{tsne_init.kl_divergence(affinities, y):.3f}",
    }


def benchmark_dataset(
    dataset: str, args: argparse.Namespace, cache: _cli.ResultCache
) -> list[_cli.TableRow]:
    get_features = functools.cache(lambda: load_features(dataset, args.data_dir))
    get_affinities = functools.cache(lambda: compute_exact_affinities(get_features()))

    def measure_package(package: str) -> _cli.TableRow:
        x = get_features()
        if sparse.issparse(x) and package not in SPARSE_PACKAGES:
            return {"first call, s": "dense input only"}
        call_count = 1 + (package == "tsne_init") + (x.shape[0] <= MAX_SAMPLES_FOR_EXTRA_CALL)
        call_count = 1 if package in PACKAGES_WITHOUT_WARMUP else call_count
        timeout = None if package in PACKAGES_WITHOUT_TIMEOUT else args.timeout
        try:
            result = fit_in_subprocess(package, x, call_count, timeout)
        except subprocess.TimeoutExpired:
            return {"first call, s": f"timeout after {timeout:.0f} s"}
        first_seconds, *later_seconds = result["seconds"]
        row = {
            "first call, s": f"{first_seconds:.2f}",
            "later calls, s": f"{min(later_seconds):.2f}" if later_seconds else "",
            "peak memory, GB": f"{result['peak_gigabytes']:.2f}",
            "iterations": str(result["iteration_count"]),
        }
        if not args.times_only:
            row |= score_embedding(x, get_affinities(), result["embedding"])
        return row

    return [
        {"dataset": dataset, "package": package}
        | cache.get_or_compute(
            [dataset, package, args.times_only], functools.partial(measure_package, package)
        )
        for package in tqdm(args.packages, dataset, disable=None)
    ]


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=DATASETS, help=load_features.__doc__)
    parser.add_argument("--packages", nargs="+", choices=PACKAGES, default=list(PACKAGES))
    parser.add_argument(
        "--limit", dest="timeout", type=float, help="timeout of a baseline, in seconds"
    )
    parser.add_argument("--times-only", action="store_true", help="skip the quality metrics")
    args = parser.parse_args(argv)
    cache = _cli.ResultCache(args, f"tsne-jax{jax.__version__}-{jax.default_backend()}")
    names = ["digits:200"] if args.quick else args.sets
    rows = [row for name in names for row in benchmark_dataset(name, args, cache)]
    _cli.report_table(args, "tsne", rows)


if __name__ == "__main__":
    main()
