"""Nearest-neighbor search on the host: brute force, or an inverted file at a target recall."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tsne_init._search import products, symmetric
from tsne_init._search.inverted_file import SHORTLIST_FACTOR, InvertedFileIndex
from tsne_init._search.neighbors import BLOCK_ENTRIES, Neighbors, select_smallest
from tsne_init._search.prefilter import PCAPrefilter
from tsne_init._search.space import MetricSpace
from tsne_init._util import parallel, progress
from tsne_init._util.inputs import Matrix

TARGET_RECALL = 0.97
RECALL_MARGIN = 1.5  # standard errors by which the sample's recall must exceed the target
CALIBRATION_SAMPLE_SIZE = 192  # points whose exact neighbors are computed
# The candidate count's lower limit and first upper limit, as multiples of max(k, MIN_K).
MIN_CANDIDATE_FACTOR, INITIAL_CANDIDATE_FACTOR, MIN_K = 12, 100, 90
MAX_CANDIDATE_FRACTION = 0.75  # of all points, above which brute force is faster
PREFILTER_MIN_FEATURES, PREFILTER_TRIAL_CELLS, PREFILTER_MIN_RECALL = 384, 8, 0.996
RECENTER_MARGIN = 30  # a cell is recentered if its variance is within this factor of rounding
MAX_QUERY_BATCH_SIZE = 256

# Positions in the array of candidates, and reduced distances; both (n_rows, k).
type Selection = tuple[np.ndarray, np.ndarray]


class _Batch(NamedTuple):
    """Queries that share their candidates: those of `cell`, or all points if it is None."""

    cell: int | None
    rows: np.ndarray


class NeighborIndex:
    """Finds the k nearest points of a space, for its own points or for new queries."""

    def __init__(self, space: MetricSpace, k: int, *, approximate: bool) -> None:
        self.space, self.k, self.n_points = space, k, space.points.shape[0]
        self.inverted_file = InvertedFileIndex(space.points) if approximate else None
        self.candidate_count: int = self.n_points
        if self.inverted_file:
            self.candidate_count, self._probe_recall = self._calibrate_candidate_count(
                self.inverted_file
            )
        if self.candidate_count > MAX_CANDIDATE_FRACTION * self.n_points:
            self.inverted_file = None

    @property
    def recall(self) -> float:
        """The fraction of the true neighbors that `find_self_neighbors` finds, on a sample."""
        return self._probe_recall * self._prefilter_and_recall[1] if self.inverted_file else 1.0

    def find_self_neighbors(self) -> Neighbors:
        """Returns the neighbors of every point, excluding itself."""
        if self.inverted_file is None:
            return self._search_exactly()
        prefilter = self._prefilter_and_recall[0]

        def select_nearest(batch: _Batch, candidates: np.ndarray) -> Selection:
            selection = prefilter and self._select_prefiltered(prefilter, batch, candidates)
            return selection or self._select_for_points(batch, candidates)

        return self._search_batches(self._make_cell_batches(self.inverted_file), select_nearest)

    def find_neighbors(self, queries: Matrix) -> Neighbors:
        """Returns the neighbors of preprocessed queries, each independent of the other queries."""
        if self.inverted_file is None:
            batches = self._make_exact_batches(queries.shape[0])
        else:
            cells = self.inverted_file.assign_queries(queries)
            order = np.argsort(cells, kind="stable")
            batches = [
                _Batch(cells[rows[0]], rows[part])
                for rows in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1)
                for part in parallel.make_slices(len(rows), MAX_QUERY_BATCH_SIZE)
            ]
        return self._search_batches(batches, functools.partial(self._select_for_queries, queries))

    def compute_mean_distances(self, rows: np.ndarray) -> np.ndarray:
        """Returns `find_self_neighbors().mean_distance[rows]`, searching for those rows only."""
        if self.inverted_file is None:
            batches = [_Batch(None, rows[part]) for _, part in self._make_exact_batches(len(rows))]
        else:
            cells = self.inverted_file.assignments
            batches = [_Batch(cells[row], np.array([row])) for row in rows.tolist()]

        def compute_means(batch: _Batch) -> np.ndarray:
            return self._select_for_points(batch, self._get_candidates(batch))[1].mean(1)

        return np.concatenate(parallel.map_threaded(compute_means, batches))

    def _search_exactly(self) -> Neighbors:
        space, batches = self.space, self._make_exact_batches(self.n_points)
        is_dense_product = space.uses_products and not space.is_sparse
        if not (is_dense_product and symmetric.is_worthwhile(space.points, self.k)):
            return self._search_batches(batches, self._select_for_points)
        indices, distances, is_valid = symmetric.search_pairs(space.points, self.k)
        invalid_rows = np.flatnonzero(~is_valid)

        def repeat_search(batch: _Batch) -> None:
            rows = invalid_rows[batch.rows]
            indices[rows], distances[rows] = self._select_for_points(_Batch(None, rows), None)

        parallel.map_threaded(repeat_search, self._make_exact_batches(len(invalid_rows)))
        squared_distances = space.to_squared_distances(distances).astype(np.float32, copy=False)
        return Neighbors(indices, squared_distances, distances.mean(1, np.float64))

    def _calibrate_candidate_count(self, inverted_file: InvertedFileIndex) -> tuple[int, float]:
        """Returns the candidate count that reaches `TARGET_RECALL`, and a sample's recall at it."""
        min_count = max(self.k, MIN_K) * MIN_CANDIDATE_FACTOR
        max_count = max(self.k, MIN_K) * INITIAL_CANDIDATE_FACTOR
        sample_size = min(CALIBRATION_SAMPLE_SIZE, self.n_points)
        sample = np.random.default_rng(0).choice(self.n_points, sample_size, replace=False)

        def search_exactly(part: slice) -> np.ndarray:
            return self._select_for_points(_Batch(None, sample[part]), None)[0]

        def count_preceding_candidates(index: int) -> np.ndarray:
            """For each true neighbor, counts the points in the cells that rank before its own."""
            sizes, cells = inverted_file.sizes, inverted_file.assignments
            ranking = inverted_file.rank_cells(cells[sample[index]], max_count)
            preceding = np.full(len(sizes), self.n_points)
            preceding[ranking] = np.cumsum(sizes[ranking]) - sizes[ranking]
            return preceding[cells[true_neighbors[index]]]

        parts = parallel.make_slices(sample_size, 24)
        true_neighbors = np.concatenate(parallel.map_threaded(search_exactly, parts))
        while True:  # `max_count` grows on demand, because ranking all cells is slow
            if SHORTLIST_FACTOR * max_count >= self.n_points:  # all cells are ranked anyway
                max_count = self.n_points
            counts = np.array(parallel.map_threaded(count_preceding_candidates, range(sample_size)))
            recalls = (counts <= np.quantile(counts, TARGET_RECALL)).mean(1)
            quantile = min(TARGET_RECALL + RECALL_MARGIN * recalls.std() / sample_size**0.5, 1)
            required_count = int(np.quantile(counts, quantile, method="higher")) + 1
            if required_count < max_count or max_count >= MAX_CANDIDATE_FRACTION * self.n_points:
                count = max(required_count, min_count)
                return count, float((counts < count).mean())
            max_count *= 4

    @functools.cached_property
    def _prefilter_and_recall(self) -> tuple[PCAPrefilter | None, float]:
        """The prefilter, if it passes a trial on a few cells, and its recall in that trial."""
        points = self.space.points
        is_high_dimensional = points.shape[1] >= PREFILTER_MIN_FEATURES
        if not (self.inverted_file and self.space.uses_products and is_high_dimensional):
            return None, 1.0
        prefilter, batches = PCAPrefilter(points), self._make_cell_batches(self.inverted_file)

        def measure_recall(batch: _Batch) -> float | None:
            candidates = self._get_candidates(batch)
            assert candidates is not None
            if (selection := self._select_prefiltered(prefilter, batch, candidates)) is None:
                return None
            radii = self._select_for_points(batch, candidates)[1].max(1, keepdims=True)
            return float((selection[1] <= radii * (1 + products.RESOLUTION)).mean())

        stride = -(-len(batches) // PREFILTER_TRIAL_CELLS)
        trials = parallel.map_threaded(measure_recall, batches[::stride])
        recalls = [recall for recall in trials if recall is not None]
        is_usable = 2 * len(recalls) > len(trials) and np.mean(recalls) >= PREFILTER_MIN_RECALL
        return (prefilter, float(np.mean(recalls))) if is_usable else (None, 1.0)

    def _make_cell_batches(self, inverted_file: InvertedFileIndex) -> list[_Batch]:
        return [_Batch(cell, rows) for cell, rows in enumerate(inverted_file.members)]

    def _make_exact_batches(self, query_count: int) -> list[_Batch]:
        # Large enough for an efficient product, small enough for two threads and bounded memory.
        efficient_size = max(BLOCK_ENTRIES // self.n_points, 128)
        size = min(efficient_size, max(-(-query_count // 2), 256), 2**24 // self.n_points)
        parts = parallel.make_slices(query_count, max(size, 16))
        return [_Batch(None, np.arange(part.start, part.stop)) for part in parts]

    def _get_candidates(self, batch: _Batch) -> np.ndarray | None:
        if batch.cell is None or not self.inverted_file:
            return None
        return self.inverted_file.get_candidates(batch.cell, self.candidate_count)

    def _search_batches(
        self, batches: list[_Batch], select_nearest: Callable[..., Selection]
    ) -> Neighbors:
        shape = (sum(len(batch.rows) for batch in batches), self.k)
        neighbors = Neighbors(
            np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(shape[0])
        )

        def search_batch(batch: _Batch) -> None:
            candidates = self._get_candidates(batch)
            positions, distances = select_nearest(batch, candidates)
            neighbors.indices[batch.rows] = (
                positions if candidates is None else candidates[positions]
            )
            neighbors.squared_distances[batch.rows] = self.space.to_squared_distances(distances)
            neighbors.mean_distance[batch.rows] = distances.mean(1)

        parallel.map_threaded(search_batch, batches, "neighbors", progress.SEARCH_WEIGHT)
        return neighbors

    def _select_for_points(self, batch: _Batch, candidates: np.ndarray | None) -> Selection:
        """Selects among `candidates` for points of the space, which must be candidates too."""
        space, (cell, rows) = self.space, batch
        self_positions = rows if candidates is None else np.searchsorted(candidates, rows)

        def select_others(block: np.ndarray) -> Selection:
            block[np.arange(len(rows)), self_positions] = np.inf
            return select_smallest(block, self.k)

        if space.uses_products and not space.is_sparse:
            # A float32 product cannot resolve distances far below the norms. The fallbacks are
            # float32 around the cell's centroid, and then float64.
            for origin in dict.fromkeys([cell] if self._needs_recentering(cell) else [None, cell]):
                points = self._gather_points(space.points, candidates, origin, np.float32)
                if origin is None:
                    norms = self._squared_norms[slice(None) if candidates is None else candidates]
                else:
                    norms = products.compute_squared_norms(points)
                block = (-2 * points[self_positions]) @ points.T
                block += norms
                positions, distances = select_others(block)
                distances += norms[self_positions, None]
                if all(distances.max(1) >= products.RESOLUTION * norms[self_positions]):
                    return positions, distances
        points = self._gather_points(
            space.points, candidates, cell, float if space.is_fast else None
        )
        return select_others(space.compute_distance_block(points[self_positions], points))

    def _select_prefiltered(
        self, prefilter: PCAPrefilter, batch: _Batch, candidates: np.ndarray
    ) -> Selection | None:
        """Runs `_select_for_points` on the prefilter's shortlist; None if that is unreliable."""
        shortlist = prefilter.select_candidates(batch.rows, candidates, self.k)
        positions, distances = self._select_for_points(batch, candidates[shortlist.positions])
        positions = shortlist.positions[positions]
        return (positions, distances) if shortlist.is_reliable(positions, distances) else None

    def _select_for_queries(
        self, queries: Matrix, batch: _Batch, candidates: np.ndarray | None
    ) -> Selection:
        # In float32 the rounding would depend on the batch size.
        block = self.space.compute_distance_block(
            self._gather_points(queries, batch.rows, batch.cell, float),
            self._gather_points(self.space.points, candidates, batch.cell, float),
        )
        return select_smallest(block.astype(np.float32) if self.space.is_fast else block, self.k)

    @functools.cached_property
    def _squared_norms(self) -> np.ndarray:
        return products.compute_squared_norms(self.space.points)

    def _needs_recentering(self, cell: int | None) -> bool:
        """Whether the variance of `cell` is too small for float32, relative to its norms."""
        if cell is None or not self.inverted_file:
            return False
        norms = self._squared_norms[self.inverted_file.members[cell]]
        centroid = self.inverted_file.centroids[cell]
        variance = norms.mean() - centroid @ centroid
        return variance < RECENTER_MARGIN * products.RESOLUTION * norms.max()

    def _gather_points(
        self, points: Matrix, rows: np.ndarray | None, cell: int | None, dtype: type | None
    ) -> Matrix:
        """Returns `points[rows]`, or all points for None, relative to the centroid of `cell`."""
        if rows is not None:
            points = points[rows] if self.space.is_sparse else points.take(rows, 0)
        points = points.astype(dtype or points.dtype, copy=False)
        if self.inverted_file and cell is not None:
            points -= self.inverted_file.centroids[cell]
        return points
