"""Compares `tsne_init.tl.ingest` with `scanpy.tl.ingest`, on a query with one class held out.

A fifth of the samples are the query, and the reference lacks class 0. Both libraries share one PCA
of the reference. The reference, embedded by t-SNE and by UMAP, is cached in the output directory;
run the command again to time the first calls in a process that has compiled nothing.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from scipy.spatial import KDTree
from sklearn.metrics import roc_auc_score

import tsne_init
from experiments import _cli, datasets
from experiments._timing import time_call

HELD_OUT_CLASS, QUERY_STRIDE, NEIGHBOR_COUNT = 0, 5, 10
# The key of the embedding in `obsm`, and the function to time.
METHODS: dict[str, tuple[str, Callable[..., Any]]] = {
    "tsne_init": ("X_tsne", tsne_init.tl.ingest),
    "tsne_init, extend=False": ("X_tsne", functools.partial(tsne_init.tl.ingest, extend=False)),
    "scanpy": ("X_umap", sc.tl.ingest),
}


def load_split(dataset: str, args: argparse.Namespace) -> tuple[Any, np.ndarray, np.ndarray]:
    """Returns the embedded reference, and the query's features and labels."""
    name, _, size = dataset.partition(":")
    x, labels = datasets.load_labeled(name, args.data_dir)
    rows = np.random.default_rng(0).permutation(len(x))[: int(size or len(x))]
    x, labels = x[rows].astype(np.float32), labels[rows]
    is_query = np.arange(len(x)) % QUERY_STRIDE == 0
    is_reference = ~is_query & (labels != HELD_OUT_CLASS)
    if (path := _cli.get_output_path(args, f"ingest-{name}-{len(x)}.h5ad")).exists():
        reference = anndata.read_h5ad(path)
    else:
        reference = anndata.AnnData(x[is_reference])
        reference.obs["class"] = pd.Categorical(labels[is_reference].astype(str))
        sc.pp.pca(reference, min(50, x.shape[1] - 1))
        tsne_init.tl.tsne(reference)
    if "scanpy" in args.methods and "X_umap" not in reference.obsm:
        sc.pp.neighbors(reference)
        sc.tl.umap(reference)
    reference.write_h5ad(path)
    return reference, x[is_query], labels[is_query]


def benchmark_method(
    method: str, reference: Any, x: np.ndarray, labels: np.ndarray
) -> _cli.TableRow:
    """Purity is the fraction of a sample's neighbors in the embedding that share its class."""
    (key, ingest), seconds = METHODS[method], []
    for _ in range(2):
        query: Any = anndata.AnnData(x)
        seconds.append(time_call(functools.partial(ingest, query, reference, obs="class"))[0])
    y = np.vstack([reference.obsm[key], query.obsm[key]])
    all_labels = np.concatenate([reference.obs["class"].astype(int), labels])
    neighbors = KDTree(y).query(query.obsm[key], NEIGHBOR_COUNT + 1)[1][:, 1:]
    purity, is_novel = (all_labels[neighbors] == labels[:, None]).mean(1), labels == HELD_OUT_CLASS
    is_correct = np.asarray(query.obs["class"]).astype(int) == labels
    novelty = query.obs.get("novelty")
    return {
        "samples": f"{reference.n_obs:,} + {query.n_obs:,}",
        "method": method,
        "first call, s": f"{seconds[0]:.2f}",
        "second call, s": f"{seconds[1]:.2f}",
        "label accuracy": f"{is_correct[~is_novel].mean():.3f}",
        "purity, known classes": f"{purity[~is_novel].mean():.3f}",
        "purity, new class": f"{purity[is_novel].mean():.3f}",
        "novelty AUC": "" if novelty is None else f"{roc_auc_score(is_novel, novelty):.3f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument(
        "--sets", nargs="+", default=["mnist:12500", "cells"], help="NAME or NAME:N_SAMPLES"
    )
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args(argv)
    sc.settings.n_jobs = -1
    for dataset in ["digits:400"] if args.quick else args.sets:
        split = load_split(dataset, args)
        rows = [benchmark_method(method, *split) for method in args.methods]
        _cli.report_table(args, f"ingest-{dataset.replace(':', '-')}", rows)


if __name__ == "__main__":
    main()
