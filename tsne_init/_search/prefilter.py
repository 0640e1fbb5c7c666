"""Discards most neighbor candidates of high-dimensional points by distances in a PCA projection."""

from typing import NamedTuple

import numpy as np

from tsne_init._decomposition import fit_pca
from tsne_init._search.neighbors import select_smallest
from tsne_init._search.products import compute_squared_distances
from tsne_init._util import parallel

COMPONENT_COUNT = 96
PCA_SAMPLE_SIZE = 2048
SHORTLIST_FACTOR = 1.5  # candidates that each query keeps, as a multiple of k
# Limits for `Shortlist.is_reliable`. At a mean of 0.4, about 0.5% of the neighbors are missed.
MAX_MEAN_MISS_PROBABILITY, MAX_MISS_PROBABILITY = 0.4, 0.9


class Shortlist(NamedTuple):
    """The candidates that pass the prefilter for a batch of queries.

    Attributes:
      positions: Sorted positions in the array of candidates.
      projected_distances: (n_queries, n_candidates), squared distances in the projection.
      thresholds: (n_queries, 1), a lower bound on those distances for discarded candidates.
    """

    positions: np.ndarray
    projected_distances: np.ndarray
    thresholds: np.ndarray

    def is_reliable(self, positions: np.ndarray, squared_distances: np.ndarray) -> bool:
        """Whether few true neighbors were discarded, judging by the (n_queries, k) that were found.

        A query's miss probability is the fraction of its neighbors that would remain neighbors if
        their projected distance were the threshold. It is near 1 if the projection does not capture
        the distances, as can happen in a small cluster.
        """
        residuals = squared_distances - np.take_along_axis(self.projected_distances, positions, 1)
        radii = squared_distances.max(1, keepdims=True)
        miss_probabilities = (self.thresholds + residuals <= radii).mean(1)
        return bool(
            miss_probabilities.mean() <= MAX_MEAN_MISS_PROBABILITY
            and miss_probabilities.max() <= MAX_MISS_PROBABILITY
        )


class PCAPrefilter:
    """Holds `points` (n_points, n_features) projected on their leading principal axes."""

    def __init__(self, points: np.ndarray) -> None:
        sample = points[:: -(-len(points) // PCA_SAMPLE_SIZE)]
        sample = sample - sample.mean(0)
        sample /= abs(sample).max() or 1
        axes = fit_pca(sample, COMPONENT_COUNT, approximate=True).axes.astype(points.dtype)
        batches = parallel.make_slices(len(points), 2**21 // points.shape[1])
        self.points = np.concatenate(
            parallel.map_threaded(lambda rows: points[rows] @ axes, batches)
        )

    def select_candidates(self, rows: np.ndarray, candidates: np.ndarray, k: int) -> Shortlist:
        """Keeps `rows`, and the `candidates` that are among the nearest of any of them."""
        origin = self.points[rows[0]]
        distances = compute_squared_distances(
            self.points[rows] - origin, self.points.take(candidates, 0) - origin
        )
        count = min(int(SHORTLIST_FACTOR * k) + 1, len(candidates))
        positions, values = select_smallest(distances, count)
        is_selected = np.zeros(len(candidates), bool)
        is_selected[positions] = True
        is_selected[np.searchsorted(candidates, rows)] = True
        return Shortlist(np.flatnonzero(is_selected), distances, values.max(1, keepdims=True))
