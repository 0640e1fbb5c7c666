"""Exact search of points among themselves, which computes each pair's distance only once.

The distances to a random sample give each point a radius that very likely holds k neighbors. Each
tile of the upper triangle of the distance matrix then serves both its rows and its columns.
"""

import math
from typing import NamedTuple

import numpy as np

from tsne_init._search import products
from tsne_init._search.neighbors import select_ragged
from tsne_init._util import parallel, progress

MIN_ENTRIES = 2**20  # of the points; below, the saved products cost less than the bookkeeping
SAMPLING_RATIO = 16  # points for each sampled one
RADIUS_MARGIN = 3  # standard deviations of the number of sampled points among k neighbors
MAX_TILE_SIZE, MIN_STRIPE_COUNT = 1024, 8


class _Edges(NamedTuple):
    """Pairs within the radius of their source, which is numbered within its stripe of rows."""

    sources: np.ndarray
    targets: np.ndarray
    squared_distances: np.ndarray


def is_worthwhile(points: np.ndarray, k: int) -> bool:
    return points.size >= MIN_ENTRIES and len(points) >= 4 * SAMPLING_RATIO * _get_sample_rank(k)


def search_pairs(points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Finds the k nearest other points of nearly all `points` (n_points, n_features).

    Returns:
      The indices and squared distances (n_points, k), and a mask (n_points,) of the rows that are
      valid. The others have too few points within their radius, or need more precision.
    """
    n_points = len(points)
    stripes = parallel.make_slices(n_points, min(MAX_TILE_SIZE, -(-n_points // MIN_STRIPE_COUNT)))
    resolutions = products.RESOLUTION * products.compute_squared_norms(points)
    # The subtraction excludes a tie at the radius, which could hold any number of duplicates.
    radii = _estimate_radii(points, k, stripes) - resolutions
    edges: dict[tuple[int, int], _Edges] = {}

    def search_tile(tile: tuple[int, int]) -> None:
        rows, columns = (stripes[index] for index in tile)
        block = products.compute_squared_distances(points[rows], points[columns])
        if rows == columns:
            np.fill_diagonal(block, np.inf)
        else:
            i, j, values = _find_below(block, radii[columns])
            edges[tile[::-1]] = _Edges(j.astype(np.uint16), i + rows.start, values)
        i, j, values = _find_below(block, radii[rows, None])
        edges[tile] = _Edges(i.astype(np.uint16), j + columns.start, values)

    def select_stripe(index: int) -> tuple[np.ndarray, ...]:
        parts = [edges.pop((index, other)) for other in range(len(stripes))]
        sources, targets, values = map(np.concatenate, zip(*parts, strict=True))
        order, stripe = np.argsort(sources, kind="stable"), stripes[index]  # a radix sort
        offsets = sources[order].searchsorted(np.arange(stripe.stop - stripe.start + 1))
        targets, values = (np.pad(array[order], (0, 1)) for array in (targets, values))
        selected = select_ragged(values, offsets, k).clip(max=len(order))
        return targets[selected], values[selected], np.diff(offsets) >= k

    tiles = [(i, j) for i in range(len(stripes)) for j in range(i, len(stripes))]
    parallel.map_threaded(search_tile, tiles, "neighbors", progress.SEARCH_WEIGHT)
    results = parallel.map_threaded(select_stripe, range(len(stripes)))
    indices, distances, is_complete = map(np.concatenate, zip(*results, strict=True))
    return indices, distances, is_complete & (distances.max(1) >= resolutions)


def _get_sample_rank(k: int) -> int:
    """Returns the rank, among the sampled points, of the one that sets a point's radius."""
    return math.ceil(k / SAMPLING_RATIO + RADIUS_MARGIN * math.sqrt(k / SAMPLING_RATIO))


def _estimate_radii(points: np.ndarray, k: int, stripes: list[slice]) -> np.ndarray:
    rng, rank = np.random.default_rng(0), _get_sample_rank(k)
    sample = points[rng.choice(len(points), len(points) // SAMPLING_RATIO, replace=False)]

    def estimate_stripe(rows: slice) -> np.ndarray:
        block = products.compute_squared_distances(points[rows], sample)
        return np.partition(block, rank, axis=1)[:, rank].copy()

    return np.concatenate(parallel.map_threaded(estimate_stripe, stripes))


def _find_below(block: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the rows, columns and values of the entries below `bounds`, which broadcast."""
    flat_indices = np.flatnonzero(block < bounds)
    return *np.divmod(flat_indices.astype(np.int32), block.shape[1]), block.take(flat_indices)
