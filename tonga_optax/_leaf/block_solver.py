"""Solves one small positive definite system for each of many blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tonga_optax._leaf.linalg import pad_axes


def solve_blocks(
    matrix: jax.Array, rhs: jax.Array, filled_count: Any, min_eigenvalue: float
) -> jax.Array:
    """Solves `matrix` (n, n, *blocks) for `rhs` (n, *blocks).

    The diagonal is at most 1, and the eigenvalues are at least `min_eigenvalue` up to rounding.
    Past the first `filled_count` rows, `matrix` is diagonal and `rhs` is zero.
    """

    def solve_on_platform(_: Any, rhs: jax.Array) -> jax.Array:
        solve_on_cpu = functools.partial(
            solve_by_cholesky, filled_count=filled_count, min_eigenvalue=min_eigenvalue
        )
        return lax.platform_dependent(matrix, rhs, cpu=solve_on_cpu, default=solve_by_lu)

    return lax.custom_linear_solve(
        lambda x: (matrix * x[None]).sum(1),
        rhs,
        solve_on_platform,
        transpose_solve=lambda _, rhs: solve_on_platform(_, rhs.conj()).conj(),
    )


def solve_by_lu(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    """Uses LU, since rounding can make a pivot negative, where a library's Cholesky gives NaN."""
    matrices, columns = jnp.moveaxis(matrix, (0, 1), (-2, -1)), jnp.moveaxis(rhs, 0, -1)[..., None]
    return jnp.moveaxis(jnp.linalg.solve(matrices, columns)[..., 0], -1, 0)


def solve_by_cholesky(
    matrix: jax.Array, rhs: jax.Array, filled_count: Any, min_eigenvalue: float
) -> jax.Array:
    """Factors row by row, vectorized over the blocks: 3 to 6 times as fast as LAPACK."""
    augmented = jnp.concatenate([matrix, rhs[:, None]], axis=1)
    index = pad_axes(jnp.arange(len(rhs) + 1), rhs.ndim)

    def factor_row(j: jax.Array, rows: jax.Array) -> jax.Array:
        row = lax.fori_loop(0, j, lambda i, row: row - rows[i, j, None].conj() * rows[i], rows[j])
        pivot = row[j, None].real
        # A row that rounding has made linearly dependent is dropped.
        row = jnp.where(pivot < min_eigenvalue / 4, index == j, row * lax.rsqrt(pivot))
        return rows.at[j].set(row)

    rows = lax.fori_loop(0, filled_count, factor_row, augmented)

    def substitute_row(iteration: jax.Array, x: jax.Array) -> jax.Array:
        j = filled_count - 1 - iteration
        value = (x[j] / rows[j, j])[None]
        return jnp.where(index[:-1] == j, value, x - (index[:-1] < j) * rows[:, j] * value)

    return lax.fori_loop(0, filled_count, substitute_row, rows[:, -1])
