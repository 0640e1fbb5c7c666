"""Principal component analysis (PCA) of dense, sparse or traced data."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from tsne_init._util import inputs, tracing
from tsne_init._util.inputs import Array, Matrix

MAX_DIRECT_FEATURES = 128  # above this count, Lanczos is faster than forming the covariance
POWER_ITERATIONS = 3
RANK_TOLERANCE = 1e-5  # a singular value below this fraction of the largest is rounding error


class PCA(NamedTuple):
    """A fitted projection.

    Attributes:
      mean: (n_features,).
      axes: (n_features, n_axes), by decreasing variance, with arbitrary signs.
    """

    mean: Array
    axes: Array

    def compute_scores(self, x: Matrix) -> Array:
        """Projects `x` (n_samples, n_features) on the axes, without densifying sparse data."""
        if tracing.is_traced(x):
            return jnp.matmul(x - self.mean[None], self.axes, precision="highest")
        return x @ self.axes.astype(x.dtype) - self.mean @ self.axes


def fit_pca(x: Matrix, n_components: int, *, approximate: bool = False) -> PCA:
    """Finds the leading principal axes of `x` (n_samples, n_features).

    Args:
      x: A float array, a CSR array or a tracer. It is centered implicitly, so its offset must not
        be far larger than its range; `Scaler` ensures that.
      n_components: The maximum number of axes. The result has fewer if `x` is too small.
      approximate: Uses `POWER_ITERATIONS` subspace iterations for untraced data, which is faster
        when `n_components` is large.
    """
    n_components = min(n_components, *x.shape)
    if tracing.is_traced(x):
        mean = x.mean(0)
        return PCA(mean, _compute_traced_axes(x - mean[None], n_components))
    n_features, mean = x.shape[1], x.mean(0, dtype=np.float64)

    def apply_covariance(vectors: np.ndarray) -> np.ndarray:
        scores = PCA(mean, vectors).compute_scores(x)
        return x.T @ scores.astype(x.dtype) - np.multiply.outer(mean, scores.sum(0))

    if not inputs.to_dense(x.max(0) - x.min(0)).any():  # Lanczos fails on a zero covariance
        return PCA(mean, np.zeros((n_features, n_components)))
    if n_features <= max(MAX_DIRECT_FEATURES, 2 * n_components):
        axes = scipy.linalg.eigh(apply_covariance(np.eye(n_features)))[1]
    elif approximate:
        axes = _run_subspace_iteration(apply_covariance, n_features, n_components)
    else:
        operator = LinearOperator((n_features, n_features), apply_covariance, dtype=np.float64)
        initial_vector = np.random.default_rng(0).uniform(-1, 1, n_features)
        basis_size = min(n_features, max(2 * n_components + 1, 10))
        axes = eigsh(operator, n_components, v0=initial_vector, ncv=basis_size, tol=1e-5)[1]
    return PCA(mean, axes[:, ::-1][:, :n_components])


def _run_subspace_iteration(
    apply_matrix: Callable[[np.ndarray], np.ndarray], size: int, vector_count: int
) -> np.ndarray:
    """Returns approximate leading eigenvectors (size, vector_count), by increasing eigenvalue."""
    basis = np.random.default_rng(0).standard_normal((size, vector_count), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis = np.linalg.qr(apply_matrix(basis))[0]
    return basis @ np.linalg.eigh(basis.T @ apply_matrix(basis))[1]


def _compute_traced_axes(centered: jax.Array, n_components: int) -> jax.Array:
    """Diagonalizes the covariance or the Gram matrix, whichever is smaller."""
    with jax.default_matmul_precision("highest"):
        if centered.shape[1] <= len(centered):
            return jnp.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, :n_components]
        axes = centered.T @ jnp.linalg.eigh(centered @ centered.T)[1][:, ::-1][:, :n_components]
    singular_values = jnp.linalg.norm(axes, axis=0, keepdims=True)
    is_nonzero = singular_values > RANK_TOLERANCE * singular_values[0, 0]
    return axes / jnp.where(is_nonzero, singular_values, jnp.inf)
