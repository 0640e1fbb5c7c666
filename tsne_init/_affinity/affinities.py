"""The affinity matrix P: the joint probabilities that t-SNE fits an embedding to."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from tsne_init._affinity import joint
from tsne_init._affinity.perplexity import NEIGHBORS_PER_PERPLEXITY, count_neighbors
from tsne_init._search import graphs
from tsne_init._search.neighbors import Neighbors
from tsne_init._util import inputs, parallel
from tsne_init._util.inputs import Array, Data, Matrix

CHUNK = 16  # entries in each chunk of a sparse row
_LEAF_NAMES = ("weights", "columns", "rows", "recall")
BATCH_ENTRIES = 2**16  # that one host thread processes at a time
_FILL_MASKS = np.tri(CHUNK + 1, CHUNK, -1, bool)  # row i selects the first i entries of a chunk


@dataclasses.dataclass(frozen=True, eq=False)
class Affinities:
    """The affinity matrix P (n, n): symmetric, with a zero diagonal and a sum of 1.

    It is a pytree, in the sample order of the input. Sparse rows are stored in chunks of 16
    entries, so that a long row does not pad the other rows.

    Attributes:
      n: The number of samples.
      weights: P itself if it is dense; otherwise (n_chunks, 16), padded with zeros.
      columns: (n_chunks, 16), the column index of each weight; None if dense.
      rows: (n_chunks,), sorted, the row index of each chunk; None if dense.
      recall: The fraction of the true neighbors that the search found, estimated on a sample.
        None if the neighbors were precomputed.
      source: The `metric`, `metric_params` and `perplexity` that P was built with, as far as they
        are known. JAX transformations drop it.
    """

    n: int
    weights: Array
    columns: Array = None
    rows: Array = None
    recall: Array = None
    source: dict[str, Any] | None = None

    @classmethod
    def from_matrix(cls, matrix: Data) -> "Affinities":
        """Builds P from precomputed similarities.

        Args:
          matrix: (n, n), dense or sparse, and non-negative.

        Returns:
          The matrix without its diagonal, symmetrized and normalized.
        """
        p = inputs.as_matrix(matrix, "matrix")
        inputs.check_pairwise(p, "affinities")
        p = p - sparse.diags_array(p.diagonal().astype(np.float64))
        if p.max() == 0:
            raise ValueError("matrix must have a positive entry off the diagonal, got only zeros")
        p = p / p.max()
        return wrap_matrix(joint.symmetrize((p / p.sum()).astype(np.float32)))

    @classmethod
    def from_neighbors(
        cls,
        indices: ArrayLike,
        distances: ArrayLike,
        perplexity: float | Sequence[float] | None = None,
    ) -> "Affinities":
        """Builds P from precomputed neighbors, such as those of faiss, pynndescent or scikit-learn.

        Args:
          indices: (n, k), the neighbors of each sample, in any order. A sample may list itself,
            and -1 marks a missing neighbor.
          distances: (n, k), not squared: take the square root of those from faiss's L2 indexes.
            Similarities raise `ValueError`.
          perplexity: One value or several; None for a third of the median neighbor count. A
            sample with fewer neighbors than the perplexity weights them equally.

        Returns:
          A sparse P over the nearest 3 × perplexity neighbors of each sample.

        Example:
          >>> import numpy as np, scipy.spatial, tsne_init
          >>> x = np.random.default_rng(0).normal(size=(100, 5))
          >>> distances, indices = scipy.spatial.KDTree(x).query(x, 16)
          >>> tsne_init.Affinities.from_neighbors(indices, distances).shape
          (100, 100)
        """
        return convert_graph(graphs.build_graph(indices, distances), perplexity)

    @property
    def is_dense(self) -> bool:
        """Whether `weights` is the full matrix."""
        return self.columns is None

    @property
    def shape(self) -> tuple[int, int]:
        """(n, n)."""
        return self.n, self.n

    def matvec(self, v: ArrayLike) -> jax.Array:
        """Multiplies by P.

        Args:
          v: (n,) or (n, m).

        Returns:
          P @ v.
        """
        if np.shape(v)[:1] != (self.n,):
            raise ValueError(f"v must have {self.n} rows, got shape {np.shape(v)}")
        return _multiply_vectors(self, jnp.asarray(v))

    @jax.jit
    def degrees(self) -> jax.Array:
        """Returns the row sums (n,)."""
        sums = self.weights.sum(1)
        return sums if self.is_dense else jax.ops.segment_sum(sums, self.rows, self.n)

    def entries(self) -> tuple[Array, Array, Array]:
        """Returns the weights, and row and column indices that broadcast to their shape."""
        if not self.is_dense:
            return self.weights, self.rows[:, None], self.columns
        indices = np.arange(self.n, dtype=np.int32)
        return self.weights, indices[:, None], np.broadcast_to(indices, self.shape)

    def to_scipy(self) -> sparse.csr_array:
        """Returns a copy as a SciPy CSR array."""
        return select_entries(self, lambda weights, *_: weights > 0)


jax.tree_util.register_pytree_with_keys(
    Affinities,
    lambda p: ([(jax.tree_util.GetAttrKey(name), getattr(p, name)) for name in _LEAF_NAMES], p.n),
    lambda n, arrays: Affinities(n, *arrays),
)


@jax.jit
def _multiply_vectors(p: Affinities, v: jax.Array) -> jax.Array:
    if p.is_dense:
        return jnp.matmul(p.weights, v, precision="highest")
    chunk_sums = jnp.einsum("cs,cs...->c...", p.weights, v[p.columns], precision="highest")
    return jax.ops.segment_sum(chunk_sums, p.rows, p.n, indices_are_sorted=True)


def convert_graph(
    graph: sparse.csr_array, perplexity: float | Sequence[float] | None
) -> Affinities:
    """Builds P from a sparse distance graph. None is a third of the median neighbor count."""
    graphs.check_distances(graph)
    n_samples, counts = graph.shape[0], graphs.count_stored_neighbors(graph)
    median_count = float(np.median(counts))
    if perplexity is None:
        perplexity = max(median_count / NEIGHBORS_PER_PERPLEXITY, 1)
    perplexities = inputs.as_perplexities(perplexity, n_samples)
    if median_count < min(max(perplexities), n_samples - 1):
        raise ValueError(
            f"perplexity={max(perplexities):g} requires at least as many neighbors in most rows, "
            f"got a median of {median_count:g} (row {counts.argmin()} has {counts.min()}). Search "
            "for more neighbors, or lower the perplexity; Affinities.from_neighbors can choose it"
        )
    k = count_neighbors(perplexities, n_samples - 1)
    neighbors = Neighbors.from_distances(*graphs.select_nearest(graph, k, exclude_self=True))
    p = wrap_matrix(joint.compute_sparse_joint(neighbors, perplexities))
    return dataclasses.replace(p, source={"perplexity": perplexity})


def wrap_matrix(matrix: Matrix) -> Affinities:
    """Wraps a symmetric float32 ndarray or CSR array that sums to 1."""
    return chunk_matrix(matrix) if sparse.issparse(matrix) else Affinities(len(matrix), matrix)


def select_entries(p: Affinities, predicate: Callable[..., np.ndarray]) -> sparse.csr_array:
    """Returns the entries of P for which `predicate(weights, rows, columns)` is true."""
    weights, rows, columns = jax.device_get(p).entries()

    def filter_chunks(chunks: slice) -> tuple[np.ndarray, ...]:
        selected = np.flatnonzero(predicate(weights[chunks], rows[chunks], columns[chunks]))
        counts = np.bincount(selected // weights.shape[1], minlength=chunks.stop - chunks.start)
        return weights[chunks].take(selected), columns[chunks].take(selected), counts

    batches = parallel.make_slices(len(weights), BATCH_ENTRIES // weights.shape[1])
    parts = parallel.map_threaded(filter_chunks, batches)
    data, indices, counts = map(np.concatenate, zip(*parts, strict=True))
    chunk_offsets = np.concatenate([[0], np.cumsum(counts)])
    indptr = chunk_offsets[np.searchsorted(rows[:, 0], np.arange(p.n + 1))]
    indptr = indptr.astype(np.int32 if chunk_offsets[-1] < 2**31 else np.int64)
    return sparse.csr_array((data, indices, indptr), p.shape)


def count_chunks(matrix: sparse.csr_array) -> int:
    return int((-(-np.diff(matrix.indptr) // CHUNK)).sum())


def chunk_matrix(
    matrix: sparse.csr_array, order: np.ndarray | None = None, capacity: int | None = None
) -> Affinities:
    """Converts a CSR array to chunks.

    Args:
      matrix: (n, n).
      order: (n,), a permutation: sample `order[i]` becomes sample i.
      capacity: The number of chunks. Unused ones are never written, and take no physical memory.
    """
    n, used_count = matrix.shape[0], count_chunks(matrix)
    if order is not None:
        matrix, inverse_order = matrix[order], np.argsort(order).astype(np.int32)
    chunk_counts = -(-np.diff(matrix.indptr) // CHUNK)
    offsets = matrix.indptr[:-1] - CHUNK * (np.cumsum(chunk_counts) - chunk_counts)
    # Rounded up by at most 3%, so that similar data sets of one size share a compilation.
    capacity = capacity or used_count + -used_count % 2 ** max(used_count.bit_length() - 6, 0)
    chunk_counts[-1] += capacity - used_count
    rows = np.repeat(np.arange(n, dtype=np.int32), chunk_counts)
    bounds = np.append(offsets[rows[:used_count]] + CHUNK * np.arange(used_count), matrix.nnz)
    weights, columns = (_allocate_chunks(capacity, dtype) for dtype in (np.float32, np.int32))

    def fill_chunks(chunks: slice) -> None:
        entries = slice(bounds[chunks.start], bounds[chunks.stop])
        is_filled = _FILL_MASKS.take(np.diff(bounds[chunks.start : chunks.stop + 1]), 0)
        indices = matrix.indices[entries]
        weights[chunks][is_filled] = matrix.data[entries]
        columns[chunks][is_filled] = indices if order is None else inverse_order.take(indices)

    parallel.map_threaded(fill_chunks, parallel.make_slices(used_count, BATCH_ENTRIES // CHUNK))
    return Affinities(n, weights, columns, rows)


def _allocate_chunks(chunk_count: int, dtype: type) -> np.ndarray:
    """Returns zeros (chunk_count, CHUNK) aligned to 64 bytes, so JAX need not copy them."""
    buffer: np.ndarray = np.zeros((chunk_count + 1) * CHUNK, dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[start : start + chunk_count * CHUNK].reshape(chunk_count, CHUNK)
