"""The covariance C = X Xᵀ of each block, stored as X and its Gram matrix G = Xᵀ X.

Equation numbers are those of Le Roux, Manzagol and Bengio (2007), section 3.2. The damping λ is
passed as its square root, `root_damping` (*blocks), which has the gradients' units and so is
representable wherever they are. Vectors have the shape (*blocks, *entries).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tonga_optax import _xla
from tonga_optax._leaf import linalg
from tonga_optax._leaf.block_solver import solve_blocks
from tonga_optax._leaf.linalg import pad_axes, safe_divide, safe_sqrt
from tonga_optax._xla import contract

MIN_DAMPING_IN_EPS = 32  # the smallest λ / trace(C), in units of the machine epsilon
MAX_TRACE_TO_COLUMN_RATIO = 32  # of √trace(C) to a column's norm, when that minimum is applied
MAX_DENSE_ENTRY_COUNT = 16


class Covariance(NamedTuple):
    """Column i of X is `scales[i]` times column i of `basis`, whose entries are at most 1."""

    basis: Any  # (*blocks, columns, *entries)
    gram: Any  # (columns, columns, *blocks): the inner products of `basis`
    scales: Any  # (columns, *blocks); zero for an unfilled column

    @property
    def block_ndim(self) -> int:
        return self.scales.ndim - 1

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.scales.dtype).eps)

    @property
    def min_relative_damping(self) -> float:
        return MIN_DAMPING_IN_EPS * self.eps


def append_gradient(
    cov: Covariance, gradient: jax.Array, column: jax.Array, decay: jax.Array
) -> Covariance:
    """C ← γ C + g gᵀ (equation 9). G gains the row and column `column` (equation 13)."""
    scale = linalg.compute_l1_norm(gradient, tuple(range(cov.block_ndim, gradient.ndim)))
    normalized = safe_divide(gradient, pad_axes(scale, gradient.ndim))
    basis = lax.dynamic_update_index_in_dim(cov.basis, normalized, column, cov.block_ndim)
    products = _project_on_basis(cov._replace(basis=basis), normalized)
    gram = cov.gram.at[:, column].set(products).at[column].set(products.conj())
    return Covariance(basis, gram, (jnp.sqrt(decay) * cov.scales).at[column].set(scale))


def compute_root_trace(cov: Covariance) -> jax.Array:
    """Returns √trace(C), of shape (*blocks)."""
    norms = _compute_column_norms(cov)
    scale = norms.sum(0)
    return scale * safe_sqrt(jnp.square(safe_divide(norms, scale[None])).sum(0))


def compute_natural_gradient(
    cov: Covariance, column: jax.Array, root_damping: jax.Array
) -> jax.Array:
    """Returns (C + λ I)⁻¹ g = X (G + λ I)⁻¹ y for the newest column g = X y (equation 12)."""
    if _prefers_dense(cov):
        normalized = cov.basis.take(column, cov.block_ndim)
        gradient = pad_axes(cov.scales[column], normalized.ndim) * normalized
        return precondition_vector(cov, gradient, column, root_damping)
    is_newest = pad_axes(jnp.arange(len(cov.scales)) == column, cov.scales.ndim)
    weights, root_diagonal = _equilibrate_gram(cov, root_damping)
    rhs = jnp.broadcast_to(is_newest, cov.scales.shape).astype(cov.gram.dtype)
    direction = _combine_columns(cov, weights * _solve_gram(cov, weights, rhs, column + 1))
    return safe_divide(direction, pad_axes(root_diagonal[column], direction.ndim))


def precondition_vector(
    cov: Covariance, vector: jax.Array, column: jax.Array, root_damping: jax.Array
) -> jax.Array:
    """Returns (C + λ I)⁻¹ u for any `vector` u. `column` is the last filled column."""
    shrunk = shrink_vector(cov, vector, column, root_damping)
    divisor = pad_axes(_clamp_damping(cov, root_damping), vector.ndim)
    return safe_divide(_xla.prevent_reassociation(safe_divide(shrunk, divisor)), divisor)


def shrink_vector(
    cov: Covariance, vector: jax.Array, column: jax.Array, root_damping: jax.Array
) -> jax.Array:
    """Returns λ (C + λ I)⁻¹ u = u − X (G + λ I)⁻¹ Xᵀ u for any `vector` u."""
    root_damping = _clamp_damping(cov, root_damping)
    if _prefers_dense(cov):
        return _shrink_densely(cov, vector, root_damping)
    weights, _ = _equilibrate_gram(cov, root_damping)
    solution = _solve_gram(cov, weights, weights * _project_on_basis(cov, vector), column + 1)
    return vector - _combine_columns(cov, weights * solution)


def truncate_rank(cov: Covariance, rank: int) -> Covariance:
    """C ← its best approximation of rank `rank`: G = V D Vᵀ, X ← X V (equation 14)."""
    axis, root_trace = cov.block_ndim, compute_root_trace(cov)
    weights = safe_divide(cov.scales, root_trace[None])
    gram = jnp.moveaxis(weights[:, None] * cov.gram * weights[None], (0, 1), (-2, -1))
    values, vectors = linalg.compute_eigenpairs(gram)
    is_solved = jnp.isfinite(values).all(-1) & jnp.isfinite(vectors).all((-2, -1))
    values = jnp.where(is_solved[..., None], values, gram.diagonal(0, -2, -1).real)
    identity = jnp.broadcast_to(jnp.eye(len(weights), dtype=gram.dtype), gram.shape)
    vectors = jnp.where(is_solved[..., None, None], vectors, identity)

    norms = jnp.sqrt(jnp.maximum(values[..., :rank], cov.eps))
    mixing = jnp.moveaxis(weights, 0, -1)[..., None] * vectors[..., :rank] / norms[..., None, :]
    basis = contract(mixing, cov.basis, [axis], [axis], axis)
    # This is the identity in exact arithmetic. Computing it keeps rounding from accumulating.
    entry_axes = range(axis + 1, basis.ndim)
    products = contract(basis.conj(), basis, entry_axes, entry_axes, axis)
    scales = root_trace[None] * jnp.moveaxis(norms, -1, 0)
    return Covariance(
        basis=lax.dynamic_update_slice_in_dim(cov.basis, basis, 0, axis),
        gram=cov.gram.at[:rank, :rank].set(jnp.moveaxis(products, (-2, -1), (0, 1))),
        scales=jnp.zeros_like(cov.scales).at[:rank].set(scales),
    )


def _clamp_damping(cov: Covariance, root_damping: jax.Array) -> jax.Array:
    """Raises the damping above the rounding error of C."""
    return jnp.maximum(root_damping, cov.min_relative_damping**0.5 * compute_root_trace(cov))


def _prefers_dense(cov: Covariance) -> bool:
    """With fewer entries than columns, G is singular and costs three digits, and C is smaller."""
    entry_count = math.prod(cov.basis.shape[cov.block_ndim + 1 :])
    return entry_count <= min(len(cov.gram), MAX_DENSE_ENTRY_COUNT)


def _shrink_densely(cov: Covariance, vector: jax.Array, root_damping: jax.Array) -> jax.Array:
    axis, block_shape = cov.block_ndim, cov.scales.shape[1:]
    scale = jnp.hypot(compute_root_trace(cov), root_damping)
    x = jnp.moveaxis(safe_divide(cov.scales, scale[None]), 0, -1)[..., None]
    x = x * cov.basis.reshape(*block_shape, len(cov.gram), -1)
    matrix = jnp.moveaxis(contract(x, x.conj(), [axis], [axis], axis), (-2, -1), (0, 1))
    damping = jnp.where(scale == 0, 1, jnp.square(safe_divide(root_damping, scale)))
    matrix += pad_axes(jnp.eye(len(matrix), dtype=x.dtype), matrix.ndim) * damping[None, None]
    rhs = jnp.moveaxis(vector.reshape(*block_shape, -1), -1, 0)
    solution = damping[None] * solve_blocks(matrix, rhs, len(rhs), cov.min_relative_damping)
    return jnp.moveaxis(solution, 0, -1).reshape(vector.shape)


def _compute_column_norms(cov: Covariance) -> jax.Array:
    """Returns the norms (columns, *blocks) of X's columns; zero for mere rounding error."""
    index = jnp.arange(len(cov.gram))
    squares = cov.gram[index, index].real
    return jnp.where(squares < cov.eps**2, 0, cov.scales * safe_sqrt(squares))


def _equilibrate_gram(cov: Covariance, root_damping: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns weights for `basis` that give G + λ I a unit diagonal, and √diag(G + λ I)."""
    norms = _compute_column_norms(cov)
    # As in `_clamp_damping`, but capped, so that one outlier does not damp the other columns.
    scale = jnp.minimum(compute_root_trace(cov)[None], MAX_TRACE_TO_COLUMN_RATIO * norms)
    root_damping = jnp.maximum(root_damping[None], cov.min_relative_damping**0.5 * scale)
    root_diagonal = jnp.hypot(norms, root_damping)
    return jnp.where(norms == 0, 0, safe_divide(cov.scales, root_diagonal)), root_diagonal


def _solve_gram(
    cov: Covariance, weights: jax.Array, rhs: jax.Array, filled_count: jax.Array
) -> jax.Array:
    is_diagonal = pad_axes(jnp.eye(len(rhs), dtype=bool), cov.gram.ndim)
    matrix = jnp.where(is_diagonal, 1, weights[:, None] * cov.gram * weights[None])
    return solve_blocks(matrix, rhs, filled_count, cov.min_relative_damping)


def _project_on_basis(cov: Covariance, vector: jax.Array) -> jax.Array:
    """Returns the inner products (columns, *blocks) of `basis` with `vector`."""
    axis, ndim = cov.block_ndim, vector.ndim
    products = contract(
        cov.basis, vector.conj(), range(axis + 1, ndim + 1), range(axis, ndim), axis
    )
    return jnp.moveaxis(products.conj(), -1, 0)


def _combine_columns(cov: Covariance, coefficients: jax.Array) -> jax.Array:
    axis = cov.block_ndim
    return contract(jnp.moveaxis(coefficients, 0, -1), cov.basis, [axis], [axis], axis)
