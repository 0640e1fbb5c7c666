"""Computes the joint probabilities P from distances, on the host."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from tsne_init._affinity import perplexity
from tsne_init._search.neighbors import Neighbors
from tsne_init._search.space import MetricSpace
from tsne_init._util import progress
from tsne_init._util.inputs import Matrix


def compute_sparse_joint(neighbors: Neighbors, perplexities: Sequence[float]) -> sparse.csr_array:
    """Returns P (n_samples, n_samples). A sample without neighbors has only incoming edges."""
    n_samples, k = neighbors.indices.shape
    values = perplexity.calibrate_in_parallel(np.asarray(neighbors.squared_distances), perplexities)
    values /= np.count_nonzero(values.any(1))
    indptr = np.arange(0, n_samples * k + 1, k, dtype=np.int32)
    conditional = sparse.csr_array(
        (values.ravel(), np.array(neighbors.indices).ravel(), indptr), (n_samples, n_samples)
    )
    conditional.eliminate_zeros()
    return symmetrize(conditional)


def compute_dense_joint(space: MetricSpace, perplexities: Sequence[float]) -> np.ndarray:
    """Returns P (n_samples, n_samples) over all pairs."""
    n_samples = space.points.shape[0]
    conditional = np.empty((n_samples, n_samples), np.float32)

    def fill_rows(rows: np.ndarray, block: np.ndarray) -> None:
        squared_distances = space.to_squared_distances(block)
        shifted = (squared_distances - squared_distances.min(1, keepdims=True)).astype(np.float32)
        conditional[rows] = perplexity.calibrate_rows(shifted, perplexities) / n_samples

    space.map_distance_blocks(fill_rows, np.arange(n_samples), progress.SEARCH_WEIGHT)
    return symmetrize(conditional)


def symmetrize(matrix: Matrix) -> Matrix:
    """Returns (M + Mᵀ) / 2 for a float32 ndarray or CSR array."""
    if sparse.issparse(matrix):
        matrix.sort_indices()
    total = matrix + (matrix.T.tocsr() if sparse.issparse(matrix) else matrix.T)
    total *= np.float32(0.5)
    return total
