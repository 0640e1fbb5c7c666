"""Small dense linear algebra, with derivatives that stay finite at degenerate inputs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tonga_optax._xla import contract


def pad_axes(x: jax.Array, ndim: int) -> jax.Array:
    """Appends axes of length 1 until `x` has `ndim` axes."""
    return jnp.expand_dims(x, range(x.ndim, ndim))


def safe_divide(numerator: Any, denominator: jax.Array) -> jax.Array:
    """Divides, treating a zero denominator as 1."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """Returns the square root, with a derivative of 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def abs_square(x: jax.Array) -> jax.Array:
    return (x * x.conj()).real


def compute_l1_norm(x: jax.Array, axis: Any = None) -> jax.Array:
    """Returns a scale for `x` in one pass, also where squares would overflow or underflow."""
    return jnp.abs(x).sum(axis)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return contract(a, b, [a.ndim - 1], [b.ndim - 2], a.ndim - 2)


def conjugate_transpose(matrices: jax.Array) -> jax.Array:
    return matrices.conj().mT


@jax.custom_jvp
def compute_eigenpairs(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns eigenvalues (..., n), in descending order, and eigenvectors (..., n, n)."""
    values, vectors = jnp.linalg.eigh(matrices)
    return values[..., ::-1], vectors[..., ::-1]


@compute_eigenpairs.defjvp
def _compute_eigenpairs_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = compute_eigenpairs(*primals)
    tangent = matmul(conjugate_transpose(vectors), matmul(tangents[0], vectors))
    gaps = values[..., None, :] - values[..., None]
    is_degenerate = abs(gaps) <= jnp.finfo(gaps.dtype).eps * values[..., :1, None]
    rotation = tangent * jnp.where(is_degenerate, 0, safe_divide(1, gaps))
    return (values, vectors), (tangent.diagonal(0, -2, -1).real, matmul(vectors, rotation))


@jax.custom_jvp
def invert_cholesky_factor(gram: jax.Array) -> jax.Array:
    """Returns L⁻¹ for `gram` = L Lᴴ (n, n), or NaN if `gram` is not positive definite."""
    factor = lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


@invert_cholesky_factor.defjvp
def _invert_cholesky_factor_jvp(primals: Any, tangents: Any) -> Any:
    inverse = invert_cholesky_factor(*primals)
    tangent = matmul(inverse, matmul(tangents[0], conjugate_transpose(inverse)))
    mask = (jnp.tri(len(tangent)) - jnp.eye(len(tangent)) / 2).astype(tangent.dtype)
    return inverse, -matmul(mask * tangent, inverse)


def orthonormalize_rows(rows: jax.Array) -> jax.Array:
    """Orthonormalizes `rows` (rank, size) by two shifted Cholesky QR factorizations.

    Unlike Householder QR, this consists of matrix products, which shard and batch well. The
    shifts keep the factorizations from failing, and shrink a row that is linearly dependent on
    the preceding ones up to rounding error.
    """
    eps = jnp.finfo(rows.dtype).eps
    rows = safe_divide(rows, safe_sqrt(abs_square(rows).sum(1, keepdims=True)))
    for shift in (8 * len(rows) * eps, 32 * eps):
        gram = matmul(rows, conjugate_transpose(rows))
        gram += shift * jnp.eye(len(rows), dtype=rows.dtype)
        rows = matmul(invert_cholesky_factor(gram), rows)
    return rows
