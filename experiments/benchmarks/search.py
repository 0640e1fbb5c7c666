"""Compares the neighbor search with other libraries, each at its cheapest setting with 97% recall.

All find the 90 nearest neighbors of every sample. The time includes building the index, and
excludes pynndescent's compilation.
"""

import argparse
import functools
from collections.abc import Callable

import faiss
import numpy as np
import pynndescent
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors
from tqdm.auto import tqdm

from experiments import _cli
from experiments._timing import time_call
from experiments.benchmarks.tsne import load_features
from tsne_init._search.index import NeighborIndex
from tsne_init._search.space import MetricSpace

N_NEIGHBORS = 90
TARGET_RECALL = 0.97
QUERY_COUNT = 500  # recall is measured on this many leading samples
MAX_KD_TREE_FEATURES = 20  # a k-d tree is slower than brute force in higher dimensions
FAISS_PARAMETER_VALUES = np.unique(np.geomspace(1, 2000, 50).astype(int)).tolist()

type RecallFn = Callable[[np.ndarray], float]  # of neighbor indices that include the sample itself
type Measurement = tuple[float, float]  # seconds, recall


def measure_tsne_init(x: np.ndarray, compute_recall: RecallFn) -> Measurement:
    def find_neighbors() -> np.ndarray:
        space = MetricSpace.from_data(x, "euclidean", None)
        return NeighborIndex(space, N_NEIGHBORS, approximate=True).find_self_neighbors().indices

    seconds, indices = time_call(find_neighbors)
    return seconds, compute_recall(np.column_stack([indices, np.arange(len(x))]))


def measure_faiss(
    factory_string: str, parameter: str, x: np.ndarray, compute_recall: RecallFn
) -> Measurement:
    index = faiss.index_factory(x.shape[1], factory_string.format(list_count=int(len(x) ** 0.5)))
    build_seconds, _ = time_call(lambda: (index.train(x), index.add(x)))
    for value in FAISS_PARAMETER_VALUES:
        faiss.ParameterSpace().set_index_parameter(index, parameter, value)
        if compute_recall(index.search(x[:QUERY_COUNT], N_NEIGHBORS + 1)[1]) >= TARGET_RECALL:
            break
    search_seconds, (_, indices) = time_call(lambda: index.search(x, N_NEIGHBORS + 1))
    return build_seconds + search_seconds, compute_recall(indices)


def measure_pynndescent(x: np.ndarray, compute_recall: RecallFn) -> Measurement:
    build_index = functools.partial(pynndescent.NNDescent, n_neighbors=N_NEIGHBORS + 1)
    build_index(x[:300])  # compiles
    for max_candidates in (10, 20, 60):
        seconds, index = time_call(
            functools.partial(build_index, x, max_candidates=max_candidates, n_jobs=-1)
        )
        if (recall := compute_recall(index.neighbor_graph[0])) >= TARGET_RECALL:
            break
    return seconds, recall


def measure_kd_tree(x: np.ndarray, compute_recall: RecallFn) -> Measurement:
    seconds, (_, indices) = time_call(lambda: KDTree(x).query(x, N_NEIGHBORS + 1, workers=-1))
    return seconds, compute_recall(indices)


METHODS: dict[str, Callable[[np.ndarray, RecallFn], Measurement]] = {
    "tsne_init": measure_tsne_init,
    "faiss IVF": functools.partial(measure_faiss, "IVF{list_count},Flat", "nprobe"),
    "faiss HNSW": functools.partial(measure_faiss, "HNSW32", "efSearch"),
    "pynndescent": measure_pynndescent,
    "k-d tree": measure_kd_tree,
}


def benchmark_dataset(
    dataset: str, args: argparse.Namespace, cache: _cli.ResultCache
) -> _cli.TableRow:
    x = np.random.default_rng(0).permutation(load_features(dataset, args.data_dir))
    queries = x[:QUERY_COUNT]
    true_distances, _ = (
        NearestNeighbors(algorithm="brute").fit(x).kneighbors(queries, N_NEIGHBORS + 1)
    )

    def compute_recall(indices: np.ndarray) -> float:
        """Counts a tie with the farthest true neighbor as correct."""
        distances = np.linalg.norm(x[indices[:QUERY_COUNT]] - queries[:, None], axis=-1)
        is_correct = distances <= true_distances[:, -1:] * (1 + 1e-5)
        return (is_correct.sum(1).mean() - 1) / N_NEIGHBORS

    row = {"dataset": dataset}
    for name, measure in tqdm(METHODS.items(), dataset, disable=None):
        if measure is not measure_kd_tree or x.shape[1] <= MAX_KD_TREE_FEATURES:
            compute = functools.partial(measure, x, compute_recall)
            seconds, recall = cache.get_or_compute([dataset, name], compute)
            row[name] = f"{seconds:.2f} s ({recall:.3f})"
    return row


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument(
        "--sets", nargs="+", default=["letter", "mnist50", "sentences"], help="datasets"
    )
    args = parser.parse_args(argv)
    cache, names = _cli.ResultCache(args, "search"), ["digits"] if args.quick else args.sets
    _cli.report_table(args, "search", [benchmark_dataset(name, args, cache) for name in names])


if __name__ == "__main__":
    main()
