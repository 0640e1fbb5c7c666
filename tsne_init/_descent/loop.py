"""The iterations of the descent, as pure functions. y has the shape (n_components, p.n).

The repulsion is summed over all pairs of points, or interpolated on the smallest of several grids
whose nodes are dense enough for the embedding's current size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.optimizer import clip_update_norms, delta_bar_delta
from tsne_init._descent.schedule import Schedule, compute_scale_update
from tsne_init._descent.state import DescentState
from tsne_init._forces import attraction, edges, grid, normalization, pairs
from tsne_init._forces.kernel import Kernel
from tsne_init._util import devices, tracing
from tsne_init._util.inputs import Array

JITTER_INTERVAL = 50  # iterations
HASH_MULTIPLIER = 0x9E3779B1  # of a multiplicative hash; `jax.random` is slow to compile


class TracedArguments(NamedTuple):
    """Points from `n_samples` to `p.n` are padding: fixed, and too far away to exert a force."""

    p: Affinities
    schedule: Schedule
    n_samples: Array
    is_free: Array  # (p.n,): False for fixed samples and padding
    block_count: Array = 1  # the blocks of P that are in use, if `block_size` is set


class StaticArguments(NamedTuple):
    """Each distinct value is compiled once."""

    kernel: Kernel
    optimizer: optax.GradientTransformation | None
    grid_sizes: tuple[int, ...]  # nodes along half an axis of each grid; empty for all pairs
    reuses_repulsion: bool
    block_size: int | None = None  # the chunks of P in each block of the CPU's attraction
    mesh: Mesh | None = None


class LoopCarry(NamedTuple):
    state: DescentState
    iteration: Array  # the number of steps taken
    z: Array  # the normalization of Q, from the latest repulsion
    grid_index: Array  # the index in `grid_sizes` of the grid that y requires

    @classmethod
    def create(cls, state: DescentState, iteration: int) -> "LoopCarry":
        return cls(state, np.int32(iteration), np.ones((), state.y.dtype), np.int32(0))


def advance(
    arguments: TracedArguments, carry: LoopCarry, stop: Array, static: StaticArguments
) -> LoopCarry:
    """Takes steps until iteration `stop`, changing grids as needed. The final `z` is up to date.

    Outside `jit`, a grid is compiled only when the embedding needs it. Inside, all of them are.
    """
    if tracing.is_traced(arguments, carry, stop):

        def advance_on_each_grid(carry: LoopCarry) -> LoopCarry:
            for grid_index in range(len(static.grid_sizes) or 1):
                carry = advance_on_grid(arguments, carry, stop, static, grid_index)
            return carry

        carry = lax.while_loop(lambda carry: carry.iteration <= stop, advance_on_each_grid, carry)
        return carry._replace(iteration=stop)
    while int(carry.iteration) <= stop:
        carry = advance_on_grid(arguments, carry, stop, static, int(carry.grid_index))
    return carry._replace(iteration=devices.put_array(stop, static.mesh))


def get_precise_normalization(carry: LoopCarry, static: StaticArguments) -> Array:
    """Returns Z after `advance`. The Z of the all-pairs repulsion is accurate to only 0.1%."""
    if static.grid_sizes:
        return carry.z
    return pairs.compute_normalization(carry.state.y, static.kernel)


@functools.partial(jax.jit, static_argnums=(3, 4))
def advance_on_grid(
    arguments: TracedArguments,
    carry: LoopCarry,
    stop: Array,
    static: StaticArguments,
    grid_index: int,
) -> LoopCarry:
    """Takes steps until iteration `stop`, or until the embedding needs another grid.

    At `stop`, one more pass of the loop only computes Z, and sets `iteration` to `stop + 1`.
    Computing it after the loop would compile the repulsion twice. There is no `cond`, which on a
    GPU would synchronize with the host, and under `vmap` would run every branch.
    """
    schedule, mesh = arguments.schedule, static.mesh
    take_step = functools.partial(_take_step, arguments, static, grid_index)

    def run_loop_body(carry: LoopCarry) -> LoopCarry:
        state, iteration, required_index = carry.state, carry.iteration, carry.grid_index
        if static.grid_sizes:
            box = grid.BoundingBox.from_points(state.y, arguments.n_samples)
            size = static.grid_sizes[grid_index]
            force, z = grid.compute_repulsion(state.y, box, size, static.kernel, mesh)
            required_index = box.select_grid_index(static.grid_sizes)
        else:
            force, z = pairs.compute_repulsion(state.y, static.kernel, mesh)
        repulsion, z = devices.replicate_arrays((force / z, z), mesh)
        is_required_grid: Array = required_index == grid_index
        # On another grid than the required one, no step is taken.
        step_limit: Array = jnp.where(is_required_grid, stop, iteration)
        if static.reuses_repulsion:
            is_early = iteration < schedule.late_phase_start
            interval = jnp.where(is_early, 1, schedule.repulsion_interval).astype(iteration.dtype)
            repulsion_age = lax.rem(iteration, interval)  # nonzero only in a resumed run
            state = state._replace(
                repulsion=jnp.where(repulsion_age == 0, repulsion, state.repulsion)
            )
            reuse_end = jnp.minimum(iteration - repulsion_age + interval, step_limit)
            state = lax.fori_loop(iteration, reuse_end, take_step, state)
        else:
            reuse_end, new_state = (
                iteration,
                take_step(iteration, state._replace(repulsion=repulsion)),
            )
            state = jax.tree.map(
                functools.partial(lax.select, iteration < step_limit), new_state, state
            )
        # A pass on the required grid always counts, so the one at `stop` ends the loop.
        return LoopCarry(
            state, jnp.maximum(reuse_end, iteration + is_required_grid), z, required_index
        )

    def should_continue(carry: LoopCarry) -> Array:
        return (carry.iteration <= stop) & (carry.grid_index == grid_index)

    return devices.replicate_arrays(lax.while_loop(should_continue, run_loop_body, carry), mesh)


def _take_step(
    arguments: TracedArguments,
    static: StaticArguments,
    grid_index: int,
    iteration: jax.Array,
    state: DescentState,
) -> DescentState:
    (p, schedule, n_samples, is_free, block_count), y = arguments, state.y
    kernel, mesh = static.kernel, static.mesh
    if static.block_size:
        attractive_force = attraction.compute_packed_attraction(
            p, y, kernel, static.block_size, block_count
        )
    else:
        attractive_force = devices.replicate_arrays(
            attraction.compute_attraction(p, y, kernel, mesh), mesh
        )
    exaggeration, learning_rate = schedule.get_exaggeration_and_rate(iteration)
    gradient = (
        is_free[None] * kernel.gradient_factor * (exaggeration * attractive_force - state.repulsion)
    )

    def compute_objective(params: jax.Array, **_: Any) -> jax.Array:
        """The function whose gradient is `gradient`, for optimizers with a line search."""
        points = jnp.where(is_free[None], params.T, y)
        current_grid = static.grid_sizes[grid_index : grid_index + 1]
        z = normalization.compute_normalization(points, kernel, current_grid)
        # The constant divisor keeps the value small, and so its differences precise.
        return exaggeration * edges.compute_energy(p, points, kernel, mesh) + jnp.log(z / p.n**2.0)

    if static.optimizer is None:
        optimizer = delta_bar_delta(learning_rate, momentum=schedule.momentum)
        updates, optimizer_state = optimizer.update(gradient, state.default_optimizer_state)
        updates += compute_scale_update(is_free[None] * y, gradient, iteration, n_samples, schedule)
        new_y = y + clip_update_norms(updates, schedule.max_update_norm)
        new_y = _jitter_duplicate_points(new_y, iteration)
        state = state._replace(default_optimizer_state=optimizer_state)
    else:
        updates, optimizer_state = optax.with_extra_args_support(static.optimizer).update(
            gradient.T,
            state.custom_optimizer_state,
            y.T,
            value=compute_objective(y.T),  # XLA removes it if the optimizer does not use it
            grad=gradient.T,
            value_fn=compute_objective,
        )
        new_y = y + jnp.transpose(updates).astype(y.dtype)
        state = state._replace(custom_optimizer_state=optimizer_state)
    return state._replace(y=jnp.where(is_free[None], new_y, y))


def _jitter_duplicate_points(y: jax.Array, iteration: jax.Array) -> jax.Array:
    """Perturbs y by a few ULPs every `JITTER_INTERVAL` steps, to separate coinciding points."""
    indices = jnp.arange(y.size, dtype=jnp.uint32).reshape(y.shape)
    noise = ((indices * indices * jnp.uint32(HASH_MULTIPLIER)) >> 28).astype(y.dtype) - 8
    is_due = jnp.fmod(iteration + 1, JITTER_INTERVAL) == 0
    return jnp.where(is_due, y * (1 + jnp.finfo(y.dtype).eps * noise), y)
