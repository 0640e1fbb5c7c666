"""Low-rank covariances of the two axes of a matrix, as the factors of a Kronecker product.

Each is stored as its leading eigenpairs. All other directions share one eigenvalue, the remainder.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tonga_optax._leaf import linalg
from tonga_optax._leaf.linalg import abs_square, matmul, safe_divide, safe_sqrt
from tonga_optax._xla import contract

MIN_GAIN_IN_EPS = 5000  # a gain is applied by subtraction, which cannot resolve less than this
MIN_DAMPING_IN_EPS_SQUARED = 1e3


class Spectrum(NamedTuple):
    """The leading eigenpairs of a covariance C. The field names are checkpoint keys."""

    basis: Any  # (rank, size): orthonormal eigenvectors
    shares: Any  # (rank,): the normalized eigenvalues, those of C / trace(C)
    root_trace: Any  # (): √trace(C)


class Factors(NamedTuple):
    """The covariances of axis 0 and axis 1 of a matrix (entries, blocks)."""

    entries: Spectrum
    blocks: Spectrum


class WhiteningOptions(NamedTuple):
    """The arguments of `scale_by_tied_tonga` that turn a covariance into a preconditioner."""

    relative_damping: Any
    remainder: Any
    power: Any
    bypass: Any


def update_factors(
    factors: Factors, matrix: jax.Array, decay: jax.Array, options: WhiteningOptions
) -> Factors:
    """Updates each C ← γ C + V Vᵀ by one subspace iteration.

    V is `matrix`, whitened by the other factor. Forming V would take further products of its
    size, so the whitening is applied to the matrix's projections instead.
    """
    scale = linalg.compute_l1_norm(matrix)
    squared_norm = abs_square(safe_divide(matrix, scale)).sum()
    min_gain = MIN_GAIN_IN_EPS * jnp.finfo(scale.dtype).eps

    def project_scaled(basis: jax.Array, axis: int) -> jax.Array:
        return safe_divide(_project_matrix(basis, matrix, axis), scale)

    def update_factor(
        axis: int, projection: jax.Array, other: Spectrum, other_projection: jax.Array
    ) -> Spectrum:
        gain_offsets = jnp.maximum(_compute_gains(other, options), min_gain) - 1
        overlaps = contract(projection, other.basis.conj(), [1], [1])
        whitened = projection + matmul(overlaps * gain_offsets[None], other.basis)
        active_offsets = jnp.where(other.shares > 0, gain_offsets, 0)
        trace = squared_norm + (active_offsets[:, None] * abs_square(other_projection)).sum()
        images = project_scaled(whitened, 1 - axis)
        return _accumulate_covariance(factors[axis], images, trace, scale, decay)

    left, right = (project_scaled(_get_probes(f), axis) for axis, f in enumerate(factors))
    entries = update_factor(0, left, factors.blocks, right)
    return Factors(entries, update_factor(1, right, entries, project_scaled(entries.basis, 0)))


def whiten_matrix(factors: Factors, matrix: jax.Array, options: WhiteningOptions) -> jax.Array:
    """Applies (C + λ I)^(−power) to each axis, scaled to leave the remainder unchanged."""
    left, right = (
        (_compute_gains(factor, options) ** options.power - 1)[:, None] * factor.basis
        for factor in factors
    )
    whitened = matrix + contract(left, _project_matrix(factors.entries.basis, matrix, 0), [0], [0])
    whitened += matmul(contract(whitened, factors.blocks.basis.conj(), [1], [1]), right)
    if options.bypass is None:
        return whitened
    # The RMS singular value of `whitened`, over the norm of `matrix`.
    scale = linalg.compute_l1_norm(matrix)
    whitened_square, square = (abs_square(safe_divide(x, scale)).sum() for x in (whitened, matrix))
    ratio = safe_sqrt(safe_divide(whitened_square, min(matrix.shape) * square))
    return whitened + options.bypass * ratio * matrix


def _compute_gains(factor: Spectrum, options: WhiteningOptions) -> jax.Array:
    """Returns the eigenvalues (rank,) of (C + λ I)⁻¹ on `basis`, relative to the remainder's."""
    (rank, size), remainder = factor.basis.shape, factor.shares.min()
    if size > rank:
        mean = jnp.maximum(1 - factor.shares.sum(), 0) / (size - rank)
        remainder = mean if options.remainder is None else options.remainder * remainder
    min_damping = MIN_DAMPING_IN_EPS_SQUARED * jnp.finfo(remainder.dtype).eps ** 2
    damping = jnp.maximum(options.relative_damping / size, min_damping)
    return (remainder + damping) / (jnp.maximum(factor.shares, remainder) + damping)


def _accumulate_covariance(
    factor: Spectrum, images: jax.Array, trace: jax.Array, scale: jax.Array, decay: jax.Array
) -> Spectrum:
    """C ← γ C + scale² N, given `trace`, that of N, and `images`, N times the probe vectors."""
    old_root_trace = jnp.sqrt(decay) * factor.root_trace
    root_trace = jnp.hypot(old_root_trace, scale * safe_sqrt(jnp.maximum(trace, 0)))
    old_weight = safe_divide(old_root_trace, root_trace) ** 2
    old_images = old_weight * factor.shares[:, None] * factor.basis
    images = old_images + safe_divide(scale, root_trace) ** 2 * images
    basis = linalg.orthonormalize_rows(images)
    eigenvalues = jnp.minimum((basis.conj() * images).real.sum(1), 1)
    is_dependent = abs_square(basis).sum(1) < 0.5
    return Spectrum(basis, jnp.where(is_dependent, 0, jnp.maximum(eigenvalues, 0)), root_trace)


def _project_matrix(basis: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    """Returns the inner products (rank, length of the other axis) along `axis` of `matrix`."""
    return contract(basis.conj(), matrix, [1], [axis])


def _get_probes(factor: Spectrum) -> jax.Array:
    """Returns `basis`, with pseudorandom vectors wherever the eigenvalue is zero."""
    return jnp.where(factor.shares[:, None] > 0, factor.basis, _make_random_rows(factor.basis))


def _make_random_rows(like: jax.Array) -> jax.Array:
    """Hashes indices into rows of about unit norm. `jax.random` is slow to compile."""
    bits = jnp.arange(1, like.size + 1, dtype=jnp.uint32).reshape(like.shape)
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return ((bits >> 16).astype(like.dtype) / 2**15 - 1) * (3 / like.shape[1]) ** 0.5
