"""Adapts P and the state to the compiled loop: pruning, permutation, padding and placement."""

import dataclasses
import functools

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from tsne_init._affinity import pruning
from tsne_init._affinity.affinities import Affinities, chunk_matrix, count_chunks
from tsne_init._affinity.on_devices import is_large_on_accelerator
from tsne_init._descent import convergence, loop
from tsne_init._descent.plan import Plan
from tsne_init._descent.schedule import Schedule
from tsne_init._descent.state import DescentState
from tsne_init._forces import edges
from tsne_init._forces.kernel import Kernel
from tsne_init._util import devices, tracing

PADDING_DISTANCE = 1e9  # between two padding points
MAX_BLOCK_SIZE = 2**15  # chunks
RESERVED_CHUNKS_PER_ROW = 16  # a P that needs more is compiled separately


class Engine:
    """Runs the compiled loop on one P. Callers see the samples unpadded and in the input's order.

    Between `load_state` and `fetch_state`, the state stays on the devices.
    """

    def __init__(
        self,
        p: Affinities,
        plan: Plan,
        kernel: Kernel,
        optimizer: optax.GradientTransformation | None,
        mesh: Mesh | None,
    ) -> None:
        self._p, self._plan, self._mesh = p, plan, mesh
        self._permutation: np.ndarray | None = None
        self._inverse_permutation = np.arange(p.n)
        loop_p, block_size, self._block_count = p, None, 1
        if plan.on_cpu and not p.is_dense:
            self._p = jax.device_get(p)
            pruned = pruning.prune_edges(p, plan.kept_mass)
            if plan.renumbers:
                self._permutation = pruning.compute_locality_permutation(pruned)
                self._inverse_permutation = np.argsort(self._permutation)
            capacity = chunk_count = count_chunks(pruned)
            if mesh is None:  # the loop skips unused blocks, so data sets can share one shape
                block_size = min(plan.rows // 2, MAX_BLOCK_SIZE)
                self._block_count = -(-chunk_count // block_size)
                capacity = RESERVED_CHUNKS_PER_ROW * plan.rows
                capacity <<= (chunk_count // capacity).bit_length()
                capacity += -capacity % block_size
            loop_p = chunk_matrix(pruned, self._permutation, capacity)
        if block_size is None:
            loop_p = _pad_affinities(loop_p, plan.rows, 1 if mesh is None else mesh.size)
        loop_p = dataclasses.replace(loop_p, n=plan.rows, recall=None)
        self._loop_p = jax.tree.map(lambda a: devices.put_array(a, mesh, split=True), loop_p)
        self._static = loop.StaticArguments(
            kernel, optimizer, plan.grids, plan.reuses_repulsion, block_size, mesh
        )

    def get_resident_affinities(self) -> Affinities:
        """Returns P, or on a mesh of accelerators the loop's sharded copy of a large P.

        That copy may end with zero chunks, whose row indices are `p.n` or more.
        """
        sharded = dataclasses.replace(self._loop_p, n=self._p.n)
        is_sharded = self._mesh is not None and self._plan.kept_mass == 1
        return sharded if is_sharded and is_large_on_accelerator(sharded) else self._p

    def load_state(
        self, state: DescentState, iteration: int, schedule: Schedule, fixed: np.ndarray | None
    ) -> None:
        n_samples, padding = self._p.n, self._plan.rows - self._p.n
        is_free = np.ones(n_samples, bool) if fixed is None else ~fixed
        is_free = is_free if self._permutation is None else is_free[self._permutation]
        state = state.permute_points(self._permutation)
        if padding:
            state = state.map_points(lambda array: np.pad(array, [(0, 0), (0, padding)]))
            state.y[:, n_samples:] = PADDING_DISTANCE * np.arange(1, padding + 1)
        arguments = (
            schedule,
            np.int32(n_samples),
            np.pad(is_free, (0, padding)),
            np.int32(self._block_count),
        )
        arguments, self._carry = jax.tree.map(
            lambda array: devices.put_array(array, self._mesh),
            (arguments, loop.LoopCarry.create(state, iteration)),
        )
        self._arguments = loop.TracedArguments(self._loop_p, *arguments)
        self._schedule = schedule

    def lower_loop(self) -> jax.stages.Lowered:
        """Lowers the loop for its first grid. `advance` finds its compilation in JAX's cache."""
        with devices.enter_mesh(self._mesh):
            return loop.advance_on_grid.lower(
                self._arguments, self._carry, np.int32(0), self._static, 0
            )

    def lower_kl(self) -> jax.stages.Lowered:
        """Lowers the program of `compute_kl`, for a single accelerator."""
        return _compute_kl.lower(self._loop_p, self._carry.state.y, 1.0, self._static.kernel, None)

    def advance(self, stop: int) -> None:
        with devices.enter_mesh(self._mesh):
            self._carry = loop.advance(self._arguments, self._carry, np.int32(stop), self._static)

    def fetch_state(self) -> DescentState:
        return self._carry.state.permute_points(self._inverse_permutation)

    def fetch_embedding(self) -> np.ndarray:
        """Returns y (n_components, n_samples) on the host."""
        return np.asarray(self._carry.state.y).take(self._inverse_permutation, 1)

    def compute_kl(self) -> float:
        """Returns the KL divergence from the unpruned P."""
        kernel, z = self._static.kernel, self._get_normalization()
        if self._plan.on_cpu and not self._p.is_dense:
            return float(edges.compute_kl(self._p, self.fetch_embedding(), z, kernel))
        with devices.enter_mesh(self._mesh):
            return float(_compute_kl(self._loop_p, self._carry.state.y, z, kernel, self._mesh))

    def measure_convergence(self, y: np.ndarray) -> convergence.Measurement:
        """Measures the current state, given the output of `fetch_embedding`."""
        z, kernel = self._get_normalization(), self._static.kernel
        measurement = convergence.measure_embedding(self._edge_sample, y, z, kernel, self._schedule)
        return convergence.Measurement(*map(float, measurement))

    @functools.cached_property
    def _edge_sample(self) -> tuple[Affinities, float]:
        return edges.sample_edges(self._p)

    def _get_normalization(self) -> float:
        with devices.enter_mesh(self._mesh):
            return float(loop.get_precise_normalization(self._carry, self._static))


_compute_kl = jax.jit(edges.compute_kl, static_argnums=(3, 4))


def _pad_affinities(p: Affinities, n_rows: int, chunk_multiple: int) -> Affinities:
    """Appends zero chunks, for a shape that similar data sets share and the devices can shard."""
    xp, length = tracing.get_namespace(p), len(p.weights)
    padding = 0 if p.is_dense else -length % n_rows
    padding += -(length + padding) % chunk_multiple
    if padding == 0:
        return p
    weights = xp.pad(p.weights, [(0, padding), (0, 0)])
    if p.is_dense:
        return Affinities(p.n, weights)
    rows = xp.concatenate([p.rows, np.linspace(p.n - 1, n_rows - 1, padding).astype(np.int32)])
    return Affinities(p.n, weights, xp.pad(p.columns, [(0, padding), (0, 0)]), rows)
