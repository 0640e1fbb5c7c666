"""Novelty: the quantile of a new sample's mean neighbor distance among the reference samples'."""

import numpy as np

from tsne_init._search import graphs
from tsne_init._search.device_queries import DeviceQueryIndex
from tsne_init._search.index import NeighborIndex
from tsne_init._util.inputs import Matrix

REFERENCE_SAMPLE_SIZE = 1000


def sample_mean_distances(index: NeighborIndex | DeviceQueryIndex) -> np.ndarray:
    """Returns the mean neighbor distances of a random sample of the index's own points."""
    rows = np.random.default_rng(0).permutation(index.n_points)[:REFERENCE_SAMPLE_SIZE]
    return index.compute_mean_distances(rows)


def compute_quantiles(values: np.ndarray, reference_values: np.ndarray) -> np.ndarray:
    """Returns the fraction of `reference_values` below each of `values`."""
    return np.sort(reference_values).searchsorted(values) / len(reference_values)


def tabulate_mean_distances(distances: Matrix, k: int) -> np.ndarray:
    """Returns `Reference.mean_distances` (n_reference, <= k) for precomputed distances."""
    graphs.check_distances(distances)
    return _compute_running_means(graphs.select_nearest(distances, k, exclude_self=True)[1])


def compute_precomputed_novelty(distances: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    """Scores neighbor `distances` (n_new, k) against a table of `tabulate_mean_distances`.

    Rows of a sparse graph differ in length, and a mean distance grows with the neighbor count. So
    both means use one count: the new sample's, limited to what most reference samples have.
    """
    novelty = np.full(len(distances), np.nan)
    if table is None:
        return novelty
    means, counts = _compute_running_means(distances), np.isfinite(distances).sum(1)
    for column in np.flatnonzero(np.isfinite(table[:, : means.shape[1]]).mean(0) >= 0.5):
        rows, reference_means = counts > column, table[np.isfinite(table[:, column]), column]
        novelty[rows] = compute_quantiles(means[rows, column], reference_means)
    return novelty


def _compute_running_means(distances: np.ndarray) -> np.ndarray:
    return np.sort(distances).cumsum(1) / np.arange(1, distances.shape[1] + 1)
