"""The finest levels of the hierarchy, for a large P that is on an accelerator or a mesh.

Summing the edges between groups at each level would need a sort of P. So here each group merges
along its heaviest single edge, as in Borůvka's algorithm, until a dense matrix can hold the sums.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from tsne_init._affinity.affinities import Affinities
from tsne_init._affinity.on_devices import is_large_on_accelerator
from tsne_init._util import devices

MAX_GROUP_COUNT = 4096
SMOOTHING_STEPS = 8  # from the groups to the samples


class Contraction(NamedTuple):
    graph: sparse.csr_array  # (n_groups, n_groups): the sum of P between each two groups
    groups: np.ndarray  # (n_samples,)


def contract_graph(p: Affinities) -> Contraction | None:
    """Merges samples into groups. Returns None for a P on the host, or of too many components."""
    if not is_large_on_accelerator(p):
        return None
    with devices.enter_mesh_of(p.weights):
        groups, sums = devices.fetch_arrays(merge_groups(p, MAX_GROUP_COUNT))
    if (group_count := groups.max() + 1) > MAX_GROUP_COUNT:
        return None
    return Contraction(sparse.csr_array(sums[:group_count, :group_count]), groups)


@functools.partial(jax.jit, static_argnums=1)
def merge_groups(p: Affinities, max_count: int) -> tuple[jax.Array, jax.Array]:
    """Returns each sample's group, numbered from 0, and P summed to (max_count, max_count)."""
    nodes, degrees = lax.iota(np.int32, p.n), p.n * p.degrees()

    def merge_once(carry: tuple) -> tuple:
        roots, count, _ = carry  # a group is identified by one of its samples
        sources, targets = roots[p.rows], roots[p.columns]
        # Edges to hubs and to large groups are discounted, which keeps the group sizes even.
        volumes = jax.ops.segment_sum(degrees, roots, p.n)
        is_outgoing = (targets != sources[:, None]) & (p.weights > 0)
        scores = jnp.where(is_outgoing, p.weights / volumes[targets], 0)
        best_scores = jax.ops.segment_max(scores.max(1), sources, p.n)
        is_best = is_outgoing & (scores == best_scores[sources, None])
        partners = jax.ops.segment_min(jnp.where(is_best, targets, p.n).min(1), sources, p.n)
        # Only small groups choose a partner, so that the last round does not undershoot by far.
        is_merging = (partners < p.n) & (volumes < p.n / max_count)
        roots = _find_roots(jnp.where(is_merging, partners, nodes))[roots]
        return roots, (roots == nodes).sum(dtype=np.int32), count

    def should_merge(carry: tuple) -> jax.Array:
        _, count, previous_count = carry
        return (count > max_count) & (count < previous_count)

    roots, *_ = lax.while_loop(should_merge, merge_once, (nodes, np.int32(p.n), np.int32(p.n + 1)))
    groups = (jnp.cumsum(roots == nodes, dtype=np.int32) - 1)[roots]
    sums = jnp.zeros((max_count, max_count), p.weights.dtype)
    return groups, sums.at[groups[p.rows, None], groups[p.columns]].add(p.weights, mode="drop")


def _find_roots(partners: jax.Array) -> jax.Array:
    """Follows `partners` from each node into a cycle, and returns the cycle's smallest node."""

    def double_pointers(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple:
        pointers, minima = carry
        return pointers[pointers], jnp.minimum(minima, minima[pointers])

    pointers, minima = lax.fori_loop(
        0, len(partners).bit_length(), double_pointers, (partners, partners)
    )
    return minima[pointers]


def smooth_positions(
    p: Affinities, y: np.ndarray, self_loop_weight: float, step_count: int
) -> np.ndarray:
    """Runs `diffuse_positions` where P is, and returns the result on the host."""
    with devices.enter_mesh_of(p.weights):
        y = y.astype(np.float32)
        return devices.fetch_arrays(diffuse_positions(p, y, self_loop_weight, step_count))


@jax.jit
def diffuse_positions(
    p: Affinities, y: jax.Array, self_loop_weight: float, step_count: int
) -> jax.Array:
    """Replaces each row of y (n_samples, n_components) by a weighted mean of its neighbors."""
    degrees = p.degrees()[:, None]
    self_weights = self_loop_weight * degrees + (degrees == 0)
    return lax.fori_loop(
        0, step_count, lambda _, y: (p.matvec(y) + self_weights * y) / (degrees + self_weights), y
    )
