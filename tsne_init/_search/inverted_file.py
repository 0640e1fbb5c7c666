"""An inverted file (IVF) index: points are partitioned into small cells of nearby points."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tsne_init._search.products import compute_squared_distances, compute_squared_norms
from tsne_init._util import parallel

TARGET_CELL_SIZE = 96
MAX_BRANCH_COUNT = 32
KMEANS_ITERATIONS, KMEANS_SAMPLES_PER_CENTROID = 5, 128
SHORTLIST_FACTOR = 4  # the cells that are ranked by vote hold this multiple of the candidates
VOTE_RANK_OFFSET = 3.0  # a vote has the weight 1 / (rank + VOTE_RANK_OFFSET)²


class InvertedFileIndex:
    """A partition of `points` (n_points, n_features) by hierarchical k-means.

    Attributes:
      members: The point indices in each cell. Consecutive cells tend to be close to each other.
      sizes: (n_cells,), the number of points in each cell.
      assignments: (n_points,), the cell of each point.
      centroids: (n_cells, n_features).
    """

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        self._root = _split_node(points, np.arange(len(points)))
        self._root.children[:] = parallel.map_threaded(
            lambda rows: _build_subtree(points, rows), self._root.children
        )
        self.members = list(self._root.iterate_leaves())
        self.sizes = np.array([len(rows) for rows in self.members])
        self.assignments = np.empty(len(points), int)
        cell_indices = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.assignments[np.concatenate(self.members)] = cell_indices
        self.centroids = np.stack([points[rows].mean(0) for rows in self.members])

    def assign_queries(self, queries: np.ndarray) -> np.ndarray:
        """Returns the cell (n_queries,) of each query. A copy of a point gets that point's cell."""
        assignments = np.empty(len(queries), int)
        for cell, rows in enumerate(self._root.route_queries(queries, np.arange(len(queries)))):
            assignments[rows] = cell
        return assignments

    def rank_cells(self, cell: int, point_count: int) -> np.ndarray:
        """Returns the cells to probe for `cell`, best first, totaling `point_count` points."""
        centroids, squared_norms = self._float64_centroids
        centroid_distances = squared_norms - 2 * (centroids @ centroids[cell])
        centroid_distances[
            cell
        ] = -np.inf  # ahead of other cells that hold duplicates of its points
        shortlist = self._truncate_ranking(
            np.argsort(centroid_distances), SHORTLIST_FACTOR * point_count
        )
        origin = self.centroids[cell]
        distances = compute_squared_distances(
            self.points[self.members[cell]] - origin, self.centroids[shortlist] - origin
        )
        # Each member votes for its own nearest cells, which also serves members at the boundary.
        weights = 1 / np.square(np.arange(len(shortlist)) + VOTE_RANK_OFFSET)
        votes = np.bincount(
            _argsort_approximately(distances).ravel(), np.tile(weights, len(distances))
        )
        votes[shortlist == cell] = np.inf
        return self._truncate_ranking(shortlist[np.argsort(-votes, kind="stable")], point_count)

    def get_candidates(self, cell: int, point_count: int) -> np.ndarray:
        """Returns the sorted indices of at least `point_count` points to search for `cell`."""
        probed = self.rank_cells(cell, point_count)
        return np.sort(np.concatenate([self.members[other] for other in probed]))

    @functools.cached_property
    def _float64_centroids(self) -> tuple[np.ndarray, np.ndarray]:
        """The centroids and their squared norms."""
        centroids = self.centroids.astype(np.float64)
        return centroids, compute_squared_norms(centroids)

    def _truncate_ranking(self, cells: np.ndarray, point_count: int) -> np.ndarray:
        return cells[: np.searchsorted(np.cumsum(self.sizes[cells]), point_count) + 1]


class _TreeNode(NamedTuple):
    """An internal node. A point belongs to the child with the nearest centroid."""

    origin: np.ndarray
    centroids: np.ndarray  # relative to the origin; only the first if all points are duplicates
    children: list[Any]  # nodes, or arrays of point indices for leaves

    def iterate_leaves(self) -> Iterator[np.ndarray]:
        for child in self.children:
            yield from child.iterate_leaves() if isinstance(child, _TreeNode) else [child]

    def route_queries(self, queries: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the `rows` that reach each leaf. float64 makes that independent of the batch."""
        labels = _assign_points(queries[rows].astype(np.float64) - self.origin, self.centroids)
        for label, child in enumerate(self.children):
            subset = rows[labels == label]
            yield from (
                child.route_queries(queries, subset) if isinstance(child, _TreeNode) else [subset]
            )


def _argsort_approximately(block: np.ndarray) -> np.ndarray:
    """Sorts float32 rows with the column index in the low bits: 3 times faster than `argsort`."""
    mask = 2 ** block.shape[1].bit_length() - 1
    keys = block.view(np.int32) & ~mask | np.arange(block.shape[1], dtype=np.int32)
    return np.sort(keys) & mask


def _build_subtree(points: np.ndarray, rows: np.ndarray) -> Any:
    if len(rows) <= 2 * TARGET_CELL_SIZE:
        return rows
    node = _split_node(points, rows)
    return node._replace(children=[_build_subtree(points, child) for child in node.children])


def _assign_points(x: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return (x @ centroids.T - np.vecdot(centroids, centroids) / 2).argmax(1)


def _split_node(points: np.ndarray, rows: np.ndarray) -> _TreeNode:
    branch_count = min(MAX_BRANCH_COUNT, max(len(rows) // TARGET_CELL_SIZE, 2))
    origin = points[rows[len(rows) // 2]]
    centered = points[rows] - origin
    sample = centered[:: max(len(rows) // (KMEANS_SAMPLES_PER_CENTROID * branch_count), 1)]
    centroids = sample[np.random.default_rng(0).choice(len(sample), branch_count, replace=False)]
    ones, indptr = np.ones(len(sample), points.dtype), np.arange(len(sample) + 1)
    for _ in range(KMEANS_ITERATIONS):
        labels = _assign_points(sample, centroids)
        membership = sparse.csc_array((ones, labels, indptr), (branch_count, len(sample)))
        centroids = membership @ sample / np.maximum(membership @ ones, 1)[:, None]
    labels = _assign_points(centered, centroids)
    nonempty = np.unique(labels)
    if len(nonempty) == 1:
        return _TreeNode(origin, centroids[nonempty], np.array_split(rows, branch_count))
    return _TreeNode(origin, centroids[nonempty], [rows[labels == label] for label in nonempty])
