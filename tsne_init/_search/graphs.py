"""Precomputed distances: neighbor tables, sparse neighbor graphs and dense matrices."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from tsne_init._search.generic_metrics import NEGATIVE_TOLERANCE
from tsne_init._search.neighbors import BLOCK_ENTRIES, select_smallest
from tsne_init._util import inputs, parallel
from tsne_init._util.inputs import Matrix

CHECK_SAMPLE_SIZE = 500  # rows that are tested for similarities
MIN_Z_SCORE = 5  # of the evidence from mutual neighbors that a graph holds similarities


def build_graph(indices: ArrayLike, distances: ArrayLike) -> sparse.csr_array:
    """Validates neighbor tables (n_samples, k), and converts them to a distance graph.

    An index of -1, a distance of infinity and a masked entry each mark a missing neighbor.
    """
    masks = [np.ma.getmaskarray(table) for table in (indices, distances) if np.ma.isMA(table)]
    indices, distances = np.asarray(indices), np.asarray(distances)
    if indices.dtype.kind not in "iu" or indices.ndim != 2 or indices.shape != distances.shape:
        raise ValueError(
            "indices must be integers (n_samples, k) and distances must have the same shape, got "
            f"{indices.dtype} {indices.shape} and {distances.dtype} {distances.shape}. "
            "scikit-learn, SciPy and faiss return the distances first"
        )
    n_samples = len(indices)
    is_present = ~np.logical_or.reduce([indices == -1, distances == np.inf, *masks])
    columns = indices[is_present]
    if (invalid := columns[(columns < 0) | (columns >= n_samples)]).size:
        raise ValueError(
            f"indices must range from 0 to {n_samples - 1}, or be -1 for a missing neighbor, got "
            f"{invalid[0]}"
        )
    distances = inputs.as_matrix(np.where(is_present, distances, 0), "distances")
    if distances.min() < -NEGATIVE_TOLERANCE * distances.max():
        raise ValueError(
            f"distances must be non-negative, got {distances.min():.3g}. Convert similarities to "
            "distances first"
        )
    indptr = np.concatenate([[0], np.cumsum(is_present.sum(1))])
    graph = sparse.csr_array((distances[is_present].clip(0), columns, indptr), (n_samples,) * 2)
    graph.sort_indices()
    if not graph.has_canonical_format:
        raise ValueError("a row of indices lists a neighbor twice; use -1 for a missing neighbor")
    return graph


def check_distances(distances: Matrix) -> None:
    """Raises `ValueError` unless a dense matrix or sparse graph holds distances among its rows."""
    inputs.check_pairwise(distances, "distances")
    rows = np.arange(0, distances.shape[0], -(-distances.shape[0] // CHECK_SAMPLE_SIZE))
    counts = np.diff(distances.indptr)[rows] if sparse.issparse(distances) else len(distances)
    means = distances[rows].sum(1, dtype=np.float64) / np.maximum(counts, 1)
    if np.mean(distances.diagonal()[rows] > (1 + NEGATIVE_TOLERANCE) * means) > 0.5:
        evidence = "most samples have a larger value for themselves than for other samples"
    elif sparse.issparse(distances) and _has_mutual_maxima(distances, rows):
        evidence = "the largest values of a row belong to its closest neighbors"
    else:
        return
    raise ValueError(
        f"expected distances, got similarities: {evidence}. Convert them, for example with "
        "1 - similarities, or use Affinities.from_matrix"
    )


def count_stored_neighbors(graph: sparse.csr_array) -> np.ndarray:
    """Returns the number of off-diagonal entries (n_samples,) in each row of a square graph."""
    is_stored = sparse.csr_array(
        (np.ones(graph.nnz, bool), graph.indices, graph.indptr), graph.shape
    )
    return np.diff(graph.indptr) - is_stored.diagonal()


def select_nearest(
    distances: Matrix, k: int, *, exclude_self: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and distances (n_rows, <= k) of each row's nearest stored entries.

    Shorter rows are padded with infinite distances. `exclude_self` skips the diagonal.
    """
    row_count, column_count = distances.shape
    is_graph = sparse.issparse(distances)
    lengths = np.diff(distances.indptr) if is_graph else np.full(row_count, column_count)
    k = max(min(k, lengths.max()), 1)
    indices, values = np.zeros((row_count, k), np.int32), np.full((row_count, k), np.inf)

    def select_rows(rows: np.ndarray) -> None:
        if is_graph:
            block, columns = _pad_rows(distances[rows], k)
        else:
            block = distances[rows].astype(np.float64)
            columns = np.broadcast_to(np.arange(column_count), block.shape)
        if exclude_self:
            block[columns == rows[:, None]] = np.inf
        positions, values[rows] = select_smallest(block, k)
        indices[rows] = np.take_along_axis(columns, positions, 1)

    # Rows are batched with rows of a similar length, so that a hub does not pad all the others.
    exponents = np.frexp(np.maximum(lengths, k))[1]
    buckets = {
        int(exponent): np.flatnonzero(exponents == exponent) for exponent in np.unique(exponents)
    }
    batches = [
        rows[batch]
        for exponent, rows in buckets.items()
        for batch in parallel.make_slices(len(rows), BLOCK_ENTRIES >> exponent)
    ]
    parallel.map_threaded(select_rows, batches)
    return indices, values


def _pad_rows(graph: sparse.csr_array, min_width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stored values, padded with infinity, and their columns, as dense tables."""
    lengths = np.diff(graph.indptr)
    is_stored = np.arange(max(lengths.max(), min_width)) < lengths[:, None]
    values, columns = np.full(is_stored.shape, np.inf), np.zeros(is_stored.shape, np.int32)
    values[is_stored], columns[is_stored] = graph.data, graph.indices
    return values, columns


def _has_mutual_maxima(graph: sparse.csr_array, rows: np.ndarray) -> bool:
    """Whether the neighbors with the largest values list `rows` back significantly more often.

    A sample's closest neighbor lists it more often than its farthest neighbor does. A sign test
    on that difference detects similarities in a graph that has no diagonal.
    """

    def get_row_slice(row: int) -> slice:
        return slice(graph.indptr[row], graph.indptr[row + 1])

    differences = []
    for row in rows:
        columns, values = graph.indices[get_row_slice(row)], graph.data[get_row_slice(row)]
        columns, values = columns[columns != row], values[columns != row]
        if len(values):
            is_max_mutual, is_min_mutual = (
                row in graph.indices[get_row_slice(columns[position])]
                for position in (values.argmax(), values.argmin())
            )
            differences.append(is_max_mutual - is_min_mutual)
    return bool(sum(differences) > MIN_Z_SCORE * np.count_nonzero(differences) ** 0.5)
