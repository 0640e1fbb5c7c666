"""The position of a new sample among the fixed positions of its neighbors."""

import hashlib

import numpy as np
from scipy import sparse

from tsne_init._forces.kernel import Kernel
from tsne_init._util import parallel
from tsne_init._util.inputs import Matrix

ITERATION_COUNT = 30
BATCH_ENTRIES = 2**19  # neighbor pairs that one thread processes at a time


def compute_positions(
    embedding: np.ndarray, indices: np.ndarray, weights: np.ndarray, kernel: Kernel
) -> np.ndarray:
    """Returns positions (n_new, n_components) from neighbor `indices` and `weights` (n_new, k)."""

    def optimize_batch(rows: slice) -> np.ndarray:
        anchors = embedding[indices[rows]].astype(np.float64)
        return _optimize_positions(anchors, weights[rows], kernel).astype(embedding.dtype)

    batches = parallel.make_slices(len(indices), BATCH_ENTRIES // indices.shape[1] ** 2)
    return np.concatenate(parallel.map_threaded(optimize_batch, batches))


def hash_rows(points: Matrix) -> list[bytes]:
    """Returns a digest of each row, for finding exact duplicates of reference samples."""
    if sparse.issparse(points):
        points = points.copy()
        points.eliminate_zeros()
        points.sort_indices()
        entries = np.column_stack([points.indices, points.data])
        points = np.split(entries, points.indptr[1:-1])
    return [hashlib.sha256(row + 0).digest() for row in points]  # adding 0 turns -0.0 into 0.0


def _optimize_positions(anchors: np.ndarray, weights: np.ndarray, kernel: Kernel) -> np.ndarray:
    """Minimizes Σ p log(1 + d² / width) over the distances d to `anchors` (n_new, k, n_components).

    It starts at the best anchor. Each step is a reweighted mean, which never increases the sum.
    """
    anchor_distances = np.square(anchors[:, :, None] - anchors[:, None]).sum(-1)
    losses = np.vecdot(kernel.compute_energy(anchor_distances), weights[:, None])
    y = anchors[np.arange(len(weights)), losses.argmin(1)]
    for _ in range(ITERATION_COUNT):
        offsets = anchors - y[:, None]
        coefficients = weights * kernel.compute_base(np.einsum("mkd,mkd->mk", offsets, offsets))
        y = y + np.einsum("mk,mkd->md", coefficients, offsets) / coefficients.sum(1, keepdims=True)
    return y
