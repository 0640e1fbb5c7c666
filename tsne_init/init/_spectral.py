"""Laplacian eigenmaps of a graph, computed for each connected component."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh, lobpcg

from tsne_init._util import parallel

MAX_DENSE_NODES = 400
MAX_BANDED_COST = 1e9  # nodes × bandwidth²
COMPONENT_RADIUS = 0.2  # relative to the spacing of the lattice


def compute_spectral_embedding(
    graph: sparse.csr_array, n_components: int, *, normalized: bool
) -> np.ndarray:
    """Returns the leading nontrivial unit eigenvectors of D⁻¹ P, or of D^(-1/2) P D^(-1/2).

    D holds the degrees, and `normalized` selects the second matrix. The eigenvectors of a
    disconnected graph are uninformative, so each connected component gets its own, around a point
    of a lattice, in order of decreasing size.
    """
    graph = graph.astype(np.float64)
    # For a symmetric graph, strong components equal weak ones, and need no transposition.
    count, labels = csgraph.connected_components(graph, connection="strong")
    if count == 1:
        return _embed_connected_graph(graph, n_components, normalized)
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    graph, ends = graph[order][:, order], np.cumsum(sizes)
    side, y = math.ceil(count ** (1 / n_components)), np.empty((len(order), n_components))
    for index, label in enumerate(np.lexsort((order[ends - sizes], -sizes))):
        rows = slice(ends[label] - sizes[label], ends[label])
        offsets = _embed_connected_graph(graph[rows, rows], n_components, normalized)
        center = [index // side**axis % side for axis in range(n_components)]
        y[order[rows]] = center + COMPONENT_RADIUS * offsets / (abs(offsets).max() or 1)
    y -= y.mean(0)
    return y * math.sqrt(n_components) / np.linalg.norm(y)


def _embed_connected_graph(
    graph: sparse.csr_array, n_components: int, normalized: bool
) -> np.ndarray:
    n = graph.shape[0]
    y, count = np.zeros((n, n_components)), min(n_components, n - 1)
    if count:
        root_degrees = np.sqrt(graph.sum(1))
        vectors = _compute_eigenvectors(graph, root_degrees, count)
        vectors = vectors if normalized else vectors / root_degrees[:, None]
        y[:, :count] = vectors / np.linalg.norm(vectors, axis=0)
    return y


def _compute_eigenvectors(
    graph: sparse.csr_array, root_degrees: np.ndarray, count: int
) -> np.ndarray:
    """Returns the top eigenvectors of A = D^(-1/2) P D^(-1/2), after the trivial `root_degrees`."""
    n, trivial = len(root_degrees), root_degrees / np.linalg.norm(root_degrees)
    row_roots = np.repeat(root_degrees, np.diff(graph.indptr))
    values = graph.data / row_roots / root_degrees[graph.indices]
    matrix = sparse.csr_array((values, graph.indices, graph.indptr), graph.shape)
    if n <= max(MAX_DENSE_NODES, 5 * count):
        deflated = matrix.toarray() - 3 * np.outer(trivial, trivial)
        return scipy.linalg.eigh(deflated, subset_by_index=(n - count, n - 1))[1][:, ::-1]

    def deflate(v: np.ndarray) -> np.ndarray:
        return v - trivial * (trivial * v).sum()

    try:
        with parallel.open_thread_pool() as executor:
            matvec = _make_banded_inverse(matrix) or _make_shifted_matvec(matrix, executor)
            operator = LinearOperator((n, n), lambda v: deflate(matvec(deflate(v))), dtype=float)
            ncv, v0 = max(40, 2 * count + 1), np.random.default_rng(0).uniform(-1, 1, n)
            _, vectors = eigsh(operator, count, which="LA", v0=v0, ncv=ncv, tol=5e-5, maxiter=30)
            return vectors[:, ::-1]
    except ArpackNoConvergence:
        initial_vectors = np.random.default_rng(0).normal(size=(n, count))
        with warnings.catch_warnings(action="ignore"):  # an unconverged iterate is smooth enough
            return lobpcg(matrix, initial_vectors, Y=trivial[:, None], maxiter=200)[1]


def _make_shifted_matvec(
    matrix: sparse.csr_array, executor: Executor
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns v ↦ (A + I) v, on all cores. float32 is finer than the tolerance of the solver."""
    n = matrix.shape[0]
    block_count = min(parallel.get_thread_count(), -(-matrix.nnz // 2**19))
    matrix = matrix.astype(np.float32)
    first, *others = (matrix[rows] for rows in parallel.make_slices(n, -(-n // block_count)))

    def multiply_vector(v: np.ndarray) -> np.ndarray:
        rounded = v.astype(np.float32)
        pending = executor.map(lambda block: block @ rounded, others)
        return np.concatenate([first @ rounded, *pending]) + v

    return multiply_vector


def _make_banded_inverse(matrix: sparse.csr_array) -> LinearOperator | None:
    """Returns (I − A)⁻¹ if A has a small bandwidth, whose eigenvalues are too close for Lanczos."""
    n = matrix.shape[0]
    permutation = csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)
    inverse_permutation = np.argsort(permutation).astype(np.int32)
    columns = inverse_permutation[matrix.indices]
    diagonals = np.repeat(inverse_permutation, np.diff(matrix.indptr)) - columns
    bandwidth = int(diagonals.max())
    if bandwidth > 8 * matrix.nnz / n and n * bandwidth**2 > MAX_BANDED_COST:
        return None
    bands, is_lower = np.zeros((bandwidth + 1, n)), diagonals > 0
    bands[0], bands[diagonals[is_lower], columns[is_lower]] = 1 + 1e-9, -matrix.data[is_lower]
    factor = (scipy.linalg.cholesky_banded(bands, lower=True), True)

    def solve_system(v: np.ndarray) -> np.ndarray:
        solution = scipy.linalg.cho_solve_banded(factor, v[permutation], check_finite=False)
        return solution[inverse_permutation]

    return LinearOperator((n, n), solve_system, dtype=float)
