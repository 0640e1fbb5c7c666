"""The stopping criterion of a default run, for NumPy arrays and under `jit`.

Every `INTERVAL` iterations, the objective is estimated on a fixed sample of P's edges. A run has
converged once the annealing is over, the objective has nearly stopped decreasing, and the embedding
has nearly stopped expanding. The last condition matters for a collapsed embedding, whose objective
is flat at first.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent import loop
from tsne_init._descent.schedule import Schedule
from tsne_init._forces import edges
from tsne_init._forces.kernel import Kernel
from tsne_init._util import tracing
from tsne_init._util.inputs import Array

INTERVAL = 20  # iterations
OBJECTIVE_TOLERANCE = 7e-3  # for the decrease in an interval, relative to the KL divergence
SCALE_TOLERANCE = 0.05  # for the relative change of the RMS coordinate in an interval
MIN_KL = 0.05  # the objective tolerance is relative to at least this
MAX_ITER = 2000  # of a default run


class Measurement(NamedTuple):
    """What the criterion compares between two consecutive intervals."""

    objective: Array  # the KL divergence, with the late exaggeration applied
    kl: Array
    scale: Array


def measure_embedding(
    sample: tuple[Affinities, Array], y: Array, z: Array, kernel: Kernel, schedule: Schedule
) -> Measurement:
    """Measures y (n_components, n_samples), given its Z and the result of `edges.sample_edges`."""
    (p, factor), xp = sample, tracing.get_namespace(sample, y)
    kl = edges.compute_kl(p, y, z, kernel) - xp.log(factor)
    objective = schedule.exaggerations[1] * edges.compute_energy(p, y, kernel) + xp.log(z)
    return Measurement(objective, kl, xp.sqrt(y.var(1).mean()))


def has_converged(
    previous: Measurement, current: Measurement, iteration: Array, schedule: Schedule
) -> Array:
    """Compares the measurement at `iteration` with the one from `INTERVAL` iterations earlier."""
    xp = tracing.get_namespace(current)
    is_annealed = iteration - INTERVAL >= schedule.annealing_start + schedule.annealing_length
    tolerance = OBJECTIVE_TOLERANCE * xp.maximum(current.kl, MIN_KL)
    is_flat = abs(previous.objective - current.objective) <= tolerance
    is_stationary = abs(current.scale - previous.scale) <= SCALE_TOLERANCE * previous.scale
    return is_annealed & is_flat & is_stationary


def advance_until_converged(
    arguments: loop.TracedArguments,
    carry: loop.LoopCarry,
    max_iter: Array,
    static: loop.StaticArguments,
) -> loop.LoopCarry:
    """`loop.advance` with the stopping criterion, under `jit`."""
    sample, schedule = edges.sample_edges(arguments.p), arguments.schedule

    def advance_interval(loop_state: Any) -> Any:
        carry, previous, _ = loop_state
        carry = loop.advance(arguments, carry, carry.iteration + INTERVAL, static)
        z = loop.get_precise_normalization(carry, static)
        current = measure_embedding(sample, carry.state.y, z, static.kernel, schedule)
        converged = has_converged(previous, current, carry.iteration, schedule)
        return carry, current, converged | (carry.iteration >= max_iter)

    nan = jnp.full((), jnp.nan, carry.state.y.dtype)
    initial = carry, Measurement(nan, nan, nan), jnp.array(False)
    return lax.while_loop(lambda loop_state: ~loop_state[2], advance_interval, initial)[0]


class Monitor:
    """Applies the criterion to successive measurements on the host."""

    def __init__(
        self, schedule: Schedule, measurement: tuple[float, ...] | None, converged: bool | None
    ) -> None:
        self._schedule, self.converged = schedule, bool(converged)
        self.measurement = Measurement(*measurement) if measurement else None

    def update(self, measurement: Measurement, iteration: int) -> None:
        previous, self.measurement = self.measurement, measurement
        self.converged = previous is not None and bool(
            has_converged(previous, measurement, iteration, self._schedule)
        )
