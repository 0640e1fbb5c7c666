"""Builds P from neighbors on the devices. Each device of a mesh builds its own rows.

Row i of P is the k neighbors of i, followed by its *one-way* sources: the points that list i as a
neighbor, but that i does not list. Only their count for each row visits the host.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from tsne_init._affinity import perplexity
from tsne_init._affinity.affinities import CHUNK, Affinities
from tsne_init._search.device_distances import BLOCK_ENTRIES
from tsne_init._search.neighbors import Neighbors
from tsne_init._util import devices, tracing

# A smaller P is copied to the host for the initialization, which is faster than compiling for it.
MIN_RESIDENT_SAMPLES = 30_000
TYPICAL_ENTRIES_PER_NEIGHBOR = 1.6  # in a row of P with its padding; 1 to 2 before the padding


class OneWayEdges(NamedTuple):
    """Arrays (shard_size × k,), sorted by target. Unused entries have the target n_rows."""

    targets: jax.Array
    sources: jax.Array
    weights: jax.Array


def is_large_on_accelerator(p: Affinities) -> bool:
    """Returns whether P is sparse, not traced, and too large to be copied off its accelerator."""
    is_concrete = isinstance(p.columns, jax.Array) and not tracing.is_traced(p)
    return is_concrete and jax.default_backend() != "cpu" and p.n >= MIN_RESIDENT_SAMPLES


def get_typical_capacity(padded_size: int, k: int) -> int:
    """Returns a number of chunks that suffices for most data, so that it is known in advance."""
    return padded_size * math.ceil(TYPICAL_ENTRIES_PER_NEIGHBOR * k / CHUNK)


def compute_sparse_joint(
    neighbors: Neighbors,
    n_samples: int,
    perplexities: tuple[float, ...],
    padded_size: int | None = None,
    mesh: Mesh | None = None,
) -> Affinities:
    """Returns the symmetrized P, on the device or sharded over `mesh`.

    Args:
      neighbors: The neighbors of each sample. Rows past `n_samples` are padding.
      n_samples: The number of rows of P.
      perplexities: The perplexities whose P are averaged.
      padded_size: If given, the number of chunks is a multiple of it, and at least
        `get_typical_capacity`. The descent then takes P without padding it.
      mesh: The devices over which `neighbors` is sharded.
    """
    indices, squared_distances, _ = neighbors
    with devices.enter_mesh(mesh):
        weights, edges, source_counts = match_edges(
            indices, squared_distances, n_samples, perplexities, mesh
        )
        chunk_counts = -(-(indices.shape[1] + devices.fetch_arrays(source_counts)) // CHUNK)
        chunk_counts = chunk_counts.reshape(devices.count_devices(mesh), -1)
        used_counts, shard_size = chunk_counts.sum(1, keepdims=True), chunk_counts.shape[1]
        capacity = int(used_counts.max())
        if padded_size:
            typical_capacity = get_typical_capacity(padded_size, indices.shape[1])
            capacity = max(capacity + -capacity % padded_size, typical_capacity)
        # Unused chunks are spread over all rows, since atomic additions to one row would serialize.
        chunk_counts += (capacity - used_counts + np.arange(shard_size)) // shard_size
        first_slots = CHUNK * (chunk_counts.cumsum(1) - chunk_counts)
        rows = np.arange(len(indices), dtype=np.int32).clip(max=n_samples - 1)
        first_slots, chunk_rows = (
            devices.put_array(array, mesh, split=True)
            for array in (first_slots.astype(np.int32).ravel(), rows.repeat(chunk_counts.ravel()))
        )
        weights, columns = fill_chunks(indices, weights, edges, first_slots, capacity, mesh)
    return Affinities(n_samples, weights, columns, chunk_rows)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def match_edges(
    indices: jax.Array,
    squared_distances: jax.Array,
    n_samples: int,
    perplexities: tuple[float, ...],
    mesh: Mesh | None,
) -> tuple[jax.Array, OneWayEdges, jax.Array]:
    """Returns P at `indices` (n_rows, k), the one-way edges, and their counts by target."""
    n_rows, k = indices.shape

    def match_shard(_: None, shard: tuple[jax.Array, ...]) -> tuple:
        rows, indices, squared_distances = shard
        is_sample = rows[:, None] < n_samples
        weights = is_sample * perplexity.calibrate_rows(squared_distances, perplexities)
        weights /= 2 * n_samples

        def add_reverse_weights(found: jax.Array, visitor: tuple[jax.Array, ...]) -> jax.Array:
            visitor_rows, visitor_indices, visitor_weights = visitor

            def look_up(block: tuple[jax.Array, jax.Array]) -> jax.Array:
                sources, targets = block[0], block[1] - visitor_rows[0]
                is_match = visitor_indices[targets] == sources[:, None, None]
                positions = jnp.where(is_match, lax.iota(np.int32, k), -1).max(2)
                is_mutual = (targets >= 0) & (targets < len(visitor_rows)) & (positions >= 0)
                return jnp.where(is_mutual, visitor_weights[targets, positions], -1)

            max_block_size = BLOCK_ENTRIES // k**2
            return jnp.maximum(
                found, devices.map_row_blocks(look_up, (rows, indices), max_block_size)
            )

        # The weight of the edge j → i for each edge i → j, or -1 if there is none.
        reverse_weights = devices.fold_over_shards(
            add_reverse_weights, jnp.full_like(weights, -1), (rows, indices, weights), mesh
        )
        targets = jnp.where(is_sample & (reverse_weights < 0), indices, n_rows).ravel()
        # One integer key and one value make a radix sort on a GPU, which needs no compilation.
        targets, order = lax.sort_key_val(targets, lax.iota(np.int32, targets.size))
        edges = OneWayEdges(targets, rows[0] + order // k, weights.ravel()[order])
        counts = jnp.diff(jnp.searchsorted(targets, lax.iota(np.int32, n_rows + 1)))
        if mesh is not None:
            counts = lax.psum_scatter(counts, mesh.axis_names, tiled=True)
        return weights + jnp.maximum(reverse_weights, 0), edges, counts

    shards = lax.iota(np.int32, n_rows), indices, squared_distances
    return devices.map_shards(match_shard, None, shards, mesh)


@functools.partial(jax.jit, static_argnums=(4, 5))
def fill_chunks(
    indices: jax.Array,
    weights: jax.Array,
    edges: OneWayEdges,
    first_slots: jax.Array,
    capacity: int,
    mesh: Mesh | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the weights and columns of P, with the shape (capacity, CHUNK) on each device.

    `first_slots` (n_rows,) is each row's offset in its device's flattened chunks.
    """
    k, slot_count = indices.shape[1], capacity * CHUNK

    def write_entries(arrays: tuple, slots: jax.Array, entries: tuple) -> tuple:
        return jax.tree.map(lambda a, values: a.at[slots].set(values, mode="drop"), arrays, entries)

    def fill_shard(_: None, shard: tuple) -> tuple[jax.Array, jax.Array]:
        rows, indices, weights, edges, first_slots = shard

        def append_edges(carry: tuple, visitor: OneWayEdges) -> tuple:
            arrays, next_slots = carry
            bounds = jnp.searchsorted(visitor.targets, rows[0] + lax.iota(np.int32, len(rows) + 1))
            positions = lax.iota(np.int32, len(visitor.targets))
            slots = (next_slots - bounds[:-1])[visitor.targets - rows[0]] + positions
            slots = jnp.where(
                (bounds[0] <= positions) & (positions < bounds[-1]), slots, slot_count
            )
            arrays = write_entries(arrays, slots, (visitor.weights, visitor.sources))
            return arrays, next_slots + jnp.diff(bounds)

        zeros = jnp.zeros(slot_count, weights.dtype), jnp.zeros(slot_count, np.int32)
        slots = first_slots[:, None] + lax.iota(np.int32, k)
        carry = write_entries(zeros, slots, (weights, indices)), first_slots + k
        arrays, _ = devices.fold_over_shards(append_edges, carry, edges, mesh)
        return jax.tree.map(lambda array: array.reshape(capacity, CHUNK), arrays)

    shards = lax.iota(np.int32, len(indices)), indices, weights, edges, first_slots
    return devices.map_shards(fill_shard, None, shards, mesh)
