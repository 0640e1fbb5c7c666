"""Cholesky factorization, unrolled for the smallest matrices.

Under `jax.vmap`, LAPACK's overhead for each such matrix would be a third of a step's time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve

from tonga_optax._xla import MAX_UNROLLED_SIZE


class Cholesky(NamedTuple):
    """The factorization L Lᵀ of a matrix (n, n). It has NaN if that is not positive definite."""

    pivots: jax.Array  # (n,): the squares of L's diagonal
    matrix: jax.Array  # L, or L⁻¹ if unrolled

    def solve(self, rhs: jax.Array) -> jax.Array:
        if len(rhs) > MAX_UNROLLED_SIZE:
            return cho_solve((self.matrix, True), rhs)
        return _combine_rows(self.matrix, _combine_rows(self.matrix.T, rhs))


def factorize_matrix(matrix: jax.Array) -> Cholesky:
    size = len(matrix)
    if size > MAX_UNROLLED_SIZE:
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return Cholesky(jnp.square(factor.diagonal()), factor)
    # Elimination turns [matrix | I] into [Lᵀ | L⁻¹].
    rows, index = jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)]), np.arange(size)[:, None]
    for j in range(size):
        row = rows[j] * lax.rsqrt(rows[j, j])
        rows = jnp.where(index > j, rows - row[:size, None] * row[None], rows)
        rows = jnp.where(index == j, row[None], rows)
    return Cholesky(jnp.square(rows.diagonal()), rows[:, size:])


def _combine_rows(matrix: jax.Array, weights: jax.Array) -> jax.Array:
    return sum((matrix[i] * weights[i] for i in range(1, len(weights))), matrix[0] * weights[0])
