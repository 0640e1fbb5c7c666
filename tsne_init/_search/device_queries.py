"""Exact search for new queries among points that stay on an accelerator."""

import jax
import numpy as np

from tsne_init._search import on_devices
from tsne_init._search.neighbors import Neighbors
from tsne_init._search.space import MetricSpace
from tsne_init._util import parallel

MAX_BLOCK_SIZE = 1024  # queries


class DeviceQueryIndex:
    """Answers the queries of `NeighborIndex` on the default device, for a dense and fast space.

    Queries are padded to blocks of one size. So any number of them shares one compilation, and the
    rounding of a query does not depend on the others.
    """

    def __init__(self, space: MetricSpace, k: int) -> None:
        self.space, self.k, self.n_points = space, k, len(space.points)
        self._points = jax.device_put(space.points)

    def find_neighbors(self, queries: np.ndarray) -> Neighbors:
        """Returns the neighbors of preprocessed queries (n_queries, n_features), on the host."""
        return self._search_queries(queries, np.full(len(queries), -1))

    def compute_mean_distances(self, rows: np.ndarray) -> np.ndarray:
        """Returns the mean reduced distance from the points `rows` to their k nearest others."""
        return self._search_queries(self.space.points[rows], rows).mean_distance

    def _search_queries(self, queries: np.ndarray, excluded: np.ndarray) -> Neighbors:
        uses_products = self.space.uses_products
        neighbors, is_resolved = self._search_blocks(queries, excluded, not uses_products)
        if uses_products and len(rows := np.flatnonzero(~is_resolved)):
            precise_neighbors, _ = self._search_blocks(queries[rows], excluded[rows], True)
            for array, precise_array in zip(neighbors, precise_neighbors, strict=True):
                array[rows] = precise_array
        return neighbors

    def _search_blocks(
        self, queries: np.ndarray, excluded: np.ndarray, use_differences: bool
    ) -> tuple[Neighbors, np.ndarray]:
        size = on_devices.get_max_block_size(self._points, self.k, use_differences)
        size, results = min(size, MAX_BLOCK_SIZE), []
        for part in parallel.make_slices(len(queries), size):
            rows = np.arange(part.start, part.start + size).clip(max=part.stop - 1)
            arrays = self._points, queries[rows], excluded[rows].astype(np.int32)
            results.append(
                on_devices.search_block(*arrays, self.k, str(self.space.metric), use_differences)
            )
        return jax.tree.map(
            lambda *blocks: np.concatenate(blocks)[: len(queries)], *jax.device_get(results)
        )
