"""Embeds a network's features during training: `embed_sequence`, separate runs and AlignedUMAP."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier

import tsne_init
from experiments import _cli, datasets
from experiments._timing import time_call
from tsne_init import metrics


def record_features(args: argparse.Namespace) -> list[np.ndarray]:
    """Returns the hidden layer of a network of 64 units after each of its first epochs on MNIST."""
    x, labels = datasets.load_labeled("mnist", args.data_dir)
    n_samples = 300 if args.quick else args.samples
    x, labels = x[:n_samples].astype(np.float32) / 255, labels[:n_samples]
    network, features = MLPClassifier((64,), random_state=0), []
    for _ in range(2 if args.quick else args.epochs):
        network.partial_fit(x, labels, classes=np.arange(10))
        features.append(np.maximum(x @ network.coefs_[0] + network.intercepts_[0], 0))
    return features


def embed_by_aligned_umap(xs: list[np.ndarray]) -> list[np.ndarray]:
    from umap import AlignedUMAP

    relations = [{row: row for row in range(len(x))} for x in xs[1:]]
    return list(AlignedUMAP().fit(xs, relations=relations).embeddings_)


METHODS: dict[str, Callable[[list[np.ndarray]], Any]] = {
    "embed_sequence": tsne_init.embed_sequence,
    "separate": lambda xs: [tsne_init.tsne(x) for x in xs],
    "AlignedUMAP": embed_by_aligned_umap,
}


def measure_method(name: str, xs: list[np.ndarray]) -> _cli.TableRow:
    METHODS[name](xs[:2])  # compiles
    seconds, results = time_call(functools.partial(METHODS[name], xs))
    ys = [np.asarray(result) for result in results]
    movements = [
        np.median(np.linalg.norm(after - before, axis=1)) / before.var(0).sum() ** 0.5
        for before, after in itertools.pairwise(ys)
    ]
    pairs = list(zip(xs, ys, strict=True))
    preservation = np.mean([metrics.neighbor_preservation(x, y, 10, sample=2000) for x, y in pairs])
    kl = np.mean([tsne_init.kl_divergence(tsne_init.affinities(x), y) for x, y in pairs])
    return {
        "method": name,
        "seconds": f"{seconds:.2f}",
        "movement: mean, max": f"{np.mean(movements):.2f}, {max(movements):.2f}",
        "preservation at 10": f"{preservation:.3f}",
        "KL": f"{kl:.3f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args(argv)
    xs = record_features(args)
    _cli.report_table(args, "sequence", [measure_method(name, xs) for name in args.methods])


if __name__ == "__main__":
    main()
