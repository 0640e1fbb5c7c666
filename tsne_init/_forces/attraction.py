"""The attractive force Σ_j p_ij u_ij (y_i − y_j), of shape (n_components, n_samples)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from tsne_init._affinity.affinities import CHUNK, Affinities
from tsne_init._forces import pairs
from tsne_init._forces.kernel import Kernel

IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
MIN_CHUNKS_TO_UNROLL = 1500
MAX_PACKED_COMPONENTS = 4

type Coordinates = list[jax.Array]  # one component in each real array, or two in each complex one


def compute_attraction(
    p: Affinities, y: jax.Array, kernel: Kernel, mesh: Mesh | None = None
) -> jax.Array:
    if p.is_dense:
        return pairs.compute_attraction(p.weights, y, kernel, mesh)
    unpacked = functools.partial(_compute_unpacked_attraction, p, kernel=kernel)
    packed = functools.partial(compute_packed_attraction, p, kernel=kernel)
    on_cpu = packed if len(y) <= MAX_PACKED_COMPONENTS else unpacked
    return lax.platform_dependent(y, cpu=on_cpu, default=unpacked)


def compute_packed_attraction(
    p: Affinities,
    y: jax.Array,
    kernel: Kernel,
    block_size: int | None = None,
    block_count: jax.Array | int = 1,
) -> jax.Array:
    """The CPU's version, over `block_count` blocks of `block_size` chunks, or over all chunks.

    Two components are packed into each complex number, so XLA emits one loop for both. With real
    arrays it is 5 to 20 times slower.
    """
    n_components = len(y)
    packed = [
        lax.complex(y[i], y[i + 1] if i + 1 < n_components else 0 * y[i])
        for i in range(0, n_components, 2)
    ]
    size = block_size or len(p.rows)

    def add_block(block_index: jax.Array | int, totals: Coordinates) -> Coordinates:
        start = block_index * size
        rows = lax.dynamic_slice_in_dim(p.rows, start, size, allow_negative_indices=False)
        row_coordinates = lax.optimization_barrier(_gather_points(packed, rows))

        def add_slot(slot: jax.Array, sums: Coordinates) -> Coordinates:
            # XLA fuses a slice that has one use. Slicing the whole block first would copy it.
            indices = jnp.asarray(start, slot.dtype), slot
            columns, weights = (
                lax.dynamic_slice(array, indices, (size, 1), allow_negative_indices=False)[:, 0]
                for array in (p.columns, p.weights)
            )
            column_coordinates = _gather_points(packed, columns)
            forces = _compute_edge_forces(row_coordinates, column_coordinates, weights, kernel)
            return jax.tree.map(jnp.add, sums, forces)

        zeros = [jnp.zeros_like(z) for z in row_coordinates]
        # Unrolling runs faster but compiles slower, and XLA does not fuse it for two arrays.
        unroll = 2 if size < MIN_CHUNKS_TO_UNROLL else CHUNK if n_components <= 2 else 4
        return _add_to_rows(totals, rows, lax.fori_loop(0, CHUNK, add_slot, zeros, unroll=unroll))

    totals = [jnp.zeros_like(z) for z in packed]
    if block_size is None:
        totals = add_block(0, totals)
    else:
        totals = lax.fori_loop(0, block_count, add_block, totals)
    return jnp.stack([part for z in totals for part in (z.real, z.imag)][:n_components])


def _compute_unpacked_attraction(p: Affinities, y: jax.Array, kernel: Kernel) -> jax.Array:
    starts, ends = (_gather_points(list(y), indices) for indices in (p.rows[:, None], p.columns))
    forces = _compute_edge_forces(starts, ends, p.weights, kernel)
    chunk_sums = [force.sum(1) for force in forces]
    return jnp.stack(_add_to_rows(list(jnp.zeros_like(y)), p.rows, chunk_sums))


def _compute_edge_forces(
    row_coordinates: Coordinates,
    column_coordinates: Coordinates,
    weights: jax.Array,
    kernel: Kernel,
) -> Coordinates:
    offsets = jax.tree.map(jnp.subtract, row_coordinates, column_coordinates)
    coefficients = weights * kernel.compute_base(sum(z.real**2 + z.imag**2 for z in offsets))
    return [
        lax.complex(coefficients * z.real, coefficients * z.imag)
        if jnp.iscomplexobj(z)
        else coefficients * z
        for z in offsets
    ]


def _gather_points(coordinates: Coordinates, indices: jax.Array) -> Coordinates:
    return [array.at[indices].get(**IN_BOUNDS) for array in coordinates]


def _add_to_rows(totals: Coordinates, rows: jax.Array, chunk_sums: Coordinates) -> Coordinates:
    return [
        total.at[rows].add(sums, indices_are_sorted=True, **IN_BOUNDS)
        for total, sums in zip(totals, chunk_sums, strict=True)
    ]
