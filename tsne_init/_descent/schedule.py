"""The hyperparameters at each iteration. They are traced, so other values compile nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsne_init._descent import plan
from tsne_init._descent.settings import Settings
from tsne_init._util import tracing
from tsne_init._util.inputs import Array

MAX_ANNEALING_END = 160  # a longer exaggeration ends abruptly
MAX_UPDATE_NORM = 5.0
SCALE_UPDATE_RATE, SCALE_UPDATE_RAMP_ITER = 0.15, 200
CLASSIC_MOMENTUM = 0.5
# Times n_samples^0.1, about the RMS coordinate that standard t-SNE reaches in 750 iterations.
FINAL_SCALE_FACTOR = 17.0
LOW_DIMENSIONAL_SCALE_RATIO = 1.1


class ScheduleDefaults(NamedTuple):
    """The defaults for one kind of initialization and data."""

    early_exaggeration: Array
    exaggeration_iter: Array
    late_phase_offset: Array  # the late phase begins this long before `exaggeration_iter`
    momentum: Array
    target_scale: Array


class Schedule(NamedTuple):
    """The exaggeration and learning rate are annealed geometrically from early to late values.

    In the late phase, the repulsion may be reused and `compute_scale_update` ramps up.
    """

    exaggerations: Array  # (2,): early and late
    learning_rates: Array  # (2,): early and late
    annealing_start: Array
    annealing_length: Array
    late_phase_start: Array
    repulsion_interval: Array  # in the late phase
    momentum: Array  # for the first 250 iterations
    max_update_norm: Array
    target_scale: Array  # the RMS coordinate at which the scale update vanishes

    def get_exaggeration_and_rate(self, iteration: Array) -> tuple[jax.Array, jax.Array]:
        elapsed = iteration + 1 - self.annealing_start
        fraction = jnp.clip(elapsed / (self.annealing_length + 1), 0, 1)
        early, late = jnp.stack([self.exaggerations, self.learning_rates], 1)
        exaggeration, rate = jnp.where(fraction == 1, late, early * (late / early) ** fraction)
        return exaggeration, rate


def get_defaults(
    n_samples: int, is_preoptimized: Array, is_low_dimensional: Array
) -> ScheduleDefaults:
    scale = FINAL_SCALE_FACTOR * min(n_samples, plan.MAX_SCALE_GROWTH_SAMPLES) ** 0.1
    unconverged = ScheduleDefaults(
        early_exaggeration=12.0,
        exaggeration_iter=plan.look_up_size(plan.EXAGGERATION_ITER, n_samples),
        late_phase_offset=0,
        momentum=0.8,
        target_scale=scale,
    )
    # High-dimensional neighborhoods converge best while the embedding is small.
    expand_late = ScheduleDefaults(
        early_exaggeration=4.0,
        exaggeration_iter=25,
        late_phase_offset=plan.look_up_size(plan.LATE_PHASE_OFFSETS, n_samples),
        momentum=0.85,
        target_scale=scale,
    )
    # A 1-D or 2-D manifold breaks apart if the exaggeration ends while the embedding is small.
    expand_early = ScheduleDefaults(
        early_exaggeration=6.0,
        exaggeration_iter=53,  # the longest annealing
        late_phase_offset=SCALE_UPDATE_RAMP_ITER,
        momentum=0.85,
        target_scale=min(
            LOW_DIMENSIONAL_SCALE_RATIO * scale, plan.look_up_size(plan.MAX_TARGET_SCALE, n_samples)
        ),
    )
    preoptimized = _select_defaults(is_low_dimensional, expand_early, expand_late)
    return _select_defaults(is_preoptimized, preoptimized, unconverged)


def make_schedule(settings: Settings, defaults: ScheduleDefaults, n_samples: int) -> Schedule:
    xp = tracing.get_namespace(vars(settings), defaults)
    is_auto = isinstance(settings.learning_rate, str)
    uses_default_optimizer = is_auto and not settings.has_custom_optimizer
    switch = xp.asarray(settings.exaggeration_iter, np.float32)
    factors = xp.asarray([settings.early_exaggeration, settings.late_exaggeration], np.float32)
    # The annealing begins `onset` iterations before the switch, and ends twice as many after it.
    onset = xp.clip((MAX_ANNEALING_END - switch) / 2, 0, switch) * uses_default_optimizer
    schedule = Schedule(
        exaggerations=factors,
        learning_rates=n_samples / (4 * factors) if is_auto else [settings.learning_rate] * 2,
        annealing_start=switch - onset,
        annealing_length=3 * onset,
        late_phase_start=switch - defaults.late_phase_offset,
        repulsion_interval=2 if uses_default_optimizer else 1,
        momentum=defaults.momentum if is_auto else CLASSIC_MOMENTUM,
        max_update_norm=MAX_UPDATE_NORM if is_auto else 1e30,
        target_scale=defaults.target_scale if is_auto else 0.0,
    )
    return Schedule(*(xp.asarray(value, np.float32) for value in schedule))


def compute_scale_update(
    y: jax.Array, gradient: jax.Array, iteration: Array, n_samples: Array, schedule: Schedule
) -> jax.Array:
    """Returns a gradient step on the embedding's overall scale, the slowest mode late in a run.

    It ramps up over the late phase. y must be zero beyond its first `n_samples` points.
    """
    elapsed = (iteration - schedule.late_phase_start) / SCALE_UPDATE_RAMP_ITER
    ramp = jnp.clip(elapsed, 0, 1).astype(y.dtype) ** 4
    negative_scale_gradient = jnp.clip(-(y * gradient).sum(), 0, 1)
    mean_square, target = jnp.square(y).sum() / (len(y) * n_samples), schedule.target_scale**2
    remaining_fraction = jnp.where(mean_square < target, 1 - mean_square / target, 0)
    return SCALE_UPDATE_RATE * ramp * negative_scale_gradient * remaining_fraction * y


def _select_defaults(
    condition: Array, if_true: ScheduleDefaults, if_false: ScheduleDefaults
) -> ScheduleDefaults:
    if tracing.is_traced(condition):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return if_true if condition else if_false
