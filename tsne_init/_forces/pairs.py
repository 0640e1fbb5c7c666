"""Exact sums over all pairs of points, one tile of rows at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from tsne_init._forces.kernel import Kernel
from tsne_init._util import devices
from tsne_init._util.inputs import Array

CPU_TILE_ENTRIES, ACCELERATOR_TILE_ENTRIES = 2**20, 2**26
MIN_TILE_ROWS = 32


def compute_repulsion(
    y: jax.Array, kernel: Kernel, mesh: Mesh | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns Σ_j w u (y_i − y_j), shaped like y, and Z to about 0.1%."""

    def compute_coefficients(base: jax.Array, _: jax.Array) -> jax.Array:
        return base * kernel.compute_similarity(base)

    y = _center_points(y)
    force, coefficient_sums = _sum_forces(y, compute_coefficients, kernel, mesh)
    # w = w u (1 + d² / width), and Σ w u d² follows from the forces, which saves a second pass.
    return force, coefficient_sums.sum() + jnp.maximum(2 / kernel.width * (y * force).sum(), 0)


@functools.partial(jax.jit, static_argnums=1)
def compute_normalization(y: jax.Array, kernel: Kernel) -> jax.Array:
    """Returns Z to full precision."""
    return sum_over_pairs(
        lambda squared, _: kernel.compute_similarity(kernel.compute_base(squared)), y
    )


def compute_attraction(
    weights: jax.Array, y: jax.Array, kernel: Kernel, mesh: Mesh | None = None
) -> jax.Array:
    """Returns Σ_j p u (y_i − y_j), shaped like y, for the `weights` of a dense P."""

    def compute_coefficients(base: jax.Array, start: jax.Array) -> jax.Array:
        return base * slice_tile(weights, start, mesh)

    return _sum_forces(_center_points(y), compute_coefficients, kernel, mesh)[0]


def slice_tile(weights: jax.Array, start: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Returns one tile of a dense P. On a mesh its rows are sharded, so columns are sliced."""
    n = weights.shape[1]
    if mesh is None:
        return lax.dynamic_slice_in_dim(weights, start, _get_tile_size(n))
    return lax.dynamic_slice_in_dim(weights, start, _get_tile_size(n), axis=1)[:n].T


def sum_over_pairs(term: Callable[[jax.Array, jax.Array], jax.Array], y: jax.Array) -> jax.Array:
    """Sums `term(squared distances of a tile, its start index)` over i ≠ j, in O(n) memory."""

    @jax.checkpoint
    def sum_tile(start: jax.Array, first_new_row: jax.Array) -> jax.Array:
        _, squared_distances, mask = _compute_tile(y, y, start, first_new_row)
        return jnp.where(mask, term(squared_distances, start), 0).sum()

    return lax.map(lambda bounds: sum_tile(*bounds), _get_tile_bounds(y.shape[1])).sum()


def _sum_forces(
    y: jax.Array, coefficient_fn: Callable[..., jax.Array], kernel: Kernel, mesh: Mesh | None
) -> tuple[jax.Array, jax.Array]:
    """Returns Σ_j c (y_i − y_j) and Σ_j c by a matrix product. Broadcasting is 5 times slower."""
    targets = devices.shard_rows(y, mesh, axis=1)

    def add_tile(sums: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        sources, squared_distances, mask = _compute_tile(y, targets, *bounds)
        coefficients = coefficient_fn(kernel.compute_base(squared_distances), bounds[0])
        homogeneous = jnp.concatenate([sources, jnp.ones_like(sources[:1])])
        return sums + _multiply_matrices(homogeneous, jnp.where(mask, coefficients, 0)), None

    zeros = jnp.zeros((len(y) + 1, y.shape[1]), y.dtype)
    sums = lax.scan(add_tile, zeros, _get_tile_bounds(y.shape[1]))[0]
    return y * sums[-1] - sums[:-1], sums[-1]


def _get_tile_size(n: int) -> int:
    entries = CPU_TILE_ENTRIES if jax.default_backend() == "cpu" else ACCELERATOR_TILE_ENTRIES
    tile_count = -(-n // max(entries // n, MIN_TILE_ROWS))
    return -(-n // tile_count)


def _get_tile_bounds(n: int) -> tuple[jax.Array, jax.Array]:
    """Returns each tile's start index and first new row. The last tile overlaps the one before."""
    first_new_rows = jnp.arange(0, n, _get_tile_size(n))
    return jnp.minimum(first_new_rows, n - _get_tile_size(n)), first_new_rows


def _compute_tile(
    y: jax.Array, targets: jax.Array, start: jax.Array, first_new_row: jax.Array
) -> tuple[Array, ...]:
    """Returns a tile's points, their squared distances to `targets`, and the pairs that count."""
    n = y.shape[1]
    sources = lax.dynamic_slice_in_dim(y, start, _get_tile_size(n), axis=1)
    rows = start + jnp.arange(_get_tile_size(n))[:, None]
    squared = sum(jnp.square(a[:, None] - b) for a, b in zip(sources, targets, strict=True))
    return sources, squared, (rows != jnp.arange(n)) & (rows >= first_new_row)


def _center_points(y: jax.Array) -> jax.Array:
    """Subtracts the median of three points, since the matrix product cancels far from 0."""
    a, b, c = (y[:, third * y.shape[1] // 3] for third in range(3))
    return y - jnp.clip(c, jnp.minimum(a, b), jnp.maximum(a, b))[:, None]


def _multiply_matrices(a: jax.Array, b: jax.Array) -> jax.Array:
    # The CPU's default is full precision already, and requesting it selects a slower kernel.
    return lax.platform_dependent(
        a, b, cpu=jnp.matmul, default=lambda a, b: jnp.matmul(a, b, precision="highest")
    )
