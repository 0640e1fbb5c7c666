"""The result types of a neighbor search, and top-k selection on the host."""

import math
from typing import Literal, NamedTuple

import numpy as np

from tsne_init._util.inputs import Array

# The documented values of `Plan.search`: exact on the host, approximate on the host with an
# inverted file, or on devices.
type SearchMethod = Literal["exact", "cells", "devices"]

BLOCK_ENTRIES = 2**21  # of the distance matrix, for each thread
GROUPS_PER_NEIGHBOR = 4  # in `select_smallest`; then about 1.15 k entries meet its bound
MIN_GROUP_SIZE = 4  # below it, grouping gains nothing


class Neighbors(NamedTuple):
    """The k nearest neighbors of each query, in no particular order.

    Attributes:
      indices: (n_queries, k).
      squared_distances: (n_queries, k), in an arbitrary unit for each query. Infinity pads the
        row of a query that has fewer than k neighbors.
      mean_distance: (n_queries,), the mean reduced distance (see
        `MetricSpace.compute_distance_block`), in one unit for all queries.
    """

    indices: Array
    squared_distances: Array
    mean_distance: Array

    @classmethod
    def from_distances(cls, indices: np.ndarray, distances: np.ndarray) -> "Neighbors":
        return cls(indices, square_row_distances(distances), distances.mean(1))


class SearchResult(NamedTuple):
    """The neighbors of every sample, excluding itself.

    Attributes:
      neighbors: NumPy arrays from the host, or JAX arrays from devices.
      recall: The fraction of the true neighbors that were found, estimated on a sample.
      method: The method that ran.
    """

    neighbors: Neighbors
    recall: float
    method: SearchMethod


def square_row_distances(distances: np.ndarray) -> np.ndarray:
    """Squares each row after dividing it by its largest finite entry, which avoids overflow."""
    maxima = distances.max(1, keepdims=True, where=np.isfinite(distances), initial=0)
    return np.square(distances / np.where(maxima > 0, maxima, 1), dtype=np.float64)


def select_smallest(block: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted column indices, and values, (n_rows, k) of each row's k smallest entries.

    The columns are split into groups. The k-th smallest of the groups' minima is an upper bound
    that few more than k entries meet, so only those are partitioned.
    """
    row_count, width = block.shape
    group_count, row_starts = GROUPS_PER_NEIGHBOR * k, width * np.arange(row_count + 1)
    if width < MIN_GROUP_SIZE * group_count:
        flat_indices = _partition_smallest(block, k)
    else:
        group_count = max(group_count, math.isqrt(width))  # a short inner loop is slow
        groups = block[:, : width - width % group_count].reshape(row_count, -1, group_count)
        bounds = np.partition(groups.min(1), k - 1, axis=1)[:, k - 1, None]
        flat_indices = np.flatnonzero(block <= bounds)
        offsets = flat_indices.searchsorted(row_starts)
        flat_indices = flat_indices.take(select_ragged(block.take(flat_indices), offsets, k))
    return flat_indices - row_starts[:-1, None], block.take(flat_indices)


def select_ragged(values: np.ndarray, offsets: np.ndarray, k: int) -> np.ndarray:
    """Returns the indices (n_rows, k) in `values` of each row's k smallest.

    Row i is `values[offsets[i] : offsets[i + 1]]`. The indices of a row with fewer than k values
    run past its end.
    """
    indices = offsets[:-1, None] + np.arange(max(np.diff(offsets).max(), k))
    padded = values.take(indices, mode="clip")
    padded[indices >= offsets[1:, None]] = np.inf
    return indices.take(_partition_smallest(padded, k))


def _partition_smallest(block: np.ndarray, k: int) -> np.ndarray:
    """Returns the flat indices (n_rows, k) of each row's smallest entries."""
    bounds = np.partition(block, k - 1, axis=1)[:, k - 1, None]
    is_selected = block <= bounds
    if np.count_nonzero(is_selected) != k * len(block):
        excess_counts = np.count_nonzero(is_selected, axis=1) - k
        rows = np.flatnonzero(excess_counts)
        is_tied = block[rows] == bounds[rows]
        ranks = is_tied.cumsum(1, dtype=np.int32)
        # A hash of the row decides which ties to drop. Keeping the first would favor early samples.
        hashes = np.where(is_tied, np.arange(block.shape[1], dtype=np.int32), 0).sum(1)
        tie_counts = ranks[:, -1:].copy()
        ranks -= hashes[:, None] % tie_counts
        ranks += tie_counts * (ranks <= 0)
        is_selected[rows] ^= is_tied & (ranks <= excess_counts[rows, None])
    return np.flatnonzero(is_selected).reshape(-1, k)
