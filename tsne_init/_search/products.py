"""Squared Euclidean distances from matrix products. Their error scales with the squared norms."""

import numpy as np
from scipy import sparse

from tsne_init._util import tracing
from tsne_init._util.inputs import Array, Matrix

MIN_DENSE_FRACTION = 0.05  # of non-zeros in a column, above which a dense product is faster
RESOLUTION = 1e-4  # the smallest ratio of squared distance to squared norm that float32 resolves


def compute_squared_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns (n_queries, n_points) squared Euclidean distances."""
    block = (-2 * queries) @ points.T
    block += compute_squared_norms(points)
    block += compute_squared_norms(queries)[:, None]
    return block


class SparseEuclidean:
    """Distances to all rows of a sparse matrix. Its densest columns are multiplied by BLAS."""

    def __init__(self, points: sparse.csr_array) -> None:
        columns, counts = np.unique(points.indices, return_counts=True)
        is_dense = counts > MIN_DENSE_FRACTION * points.shape[0]
        self.dense_columns, self.sparse_columns = columns[is_dense], columns[~is_dense]
        self.squared_norms = compute_squared_norms(points)
        self.dense_part = select_columns(points, self.dense_columns).toarray().T
        self.sparse_part = select_columns(points, self.sparse_columns).T.tocsr()

    def compute_squared_distances(self, queries: sparse.csr_array) -> np.ndarray:
        block = select_columns(-2 * queries, self.dense_columns).toarray() @ self.dense_part
        block += (select_columns(-2 * queries, self.sparse_columns) @ self.sparse_part).toarray()
        block += self.squared_norms
        block += compute_squared_norms(queries)[:, None]
        return block


def compute_squared_norms(x: Matrix) -> Array:
    if sparse.issparse(x):
        return compute_row_sums(x.power(2))
    return tracing.get_namespace(x).vecdot(x, x)


def compute_row_sums(x: sparse.csr_array) -> np.ndarray:
    """Equals `x.sum(1)`, which can allocate memory in proportion to the column count."""
    rows = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))
    return np.bincount(rows, x.data, x.shape[0])


def select_columns(x: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """Equals `x[:, columns]` for sorted `columns`, at a cost proportional to the non-zeros."""
    positions = np.searchsorted(columns, x.indices)
    is_selected = np.pad(columns, (0, 1), constant_values=-1)[positions] == x.indices
    indptr = np.concatenate([[0], np.cumsum(is_selected)])[x.indptr]
    return sparse.csr_array(
        (x.data[is_selected], positions[is_selected], indptr), (x.shape[0], len(columns))
    )


def drop_empty_columns(x: Matrix) -> Matrix:
    """Drops the all-zero columns of a sparse matrix; hashed features leave nearly all empty."""
    return select_columns(x, np.union1d(x.indices, [0])) if sparse.issparse(x) else x
