"""A Levenberg-Marquardt step, which is tried on the residual function before it is taken."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tonga_optax._leaf.linalg import safe_divide
from tonga_optax._least_squares import damping as damping_rules
from tonga_optax._least_squares.damping import SAME_BATCH_TOLERANCE, History, Model
from tonga_optax._least_squares.jacobian import is_overdetermined
from tonga_optax._least_squares.system import REFINEMENT_PASS_COUNT, Factorization
from tonga_optax._least_squares.vectors import compute_norm, compute_squared_norm

MAX_TRIAL_COUNT = 4  # in one step; the next step continues from the damping that they reach
# The gain ratio is the loss's actual decrease over the predicted one.
POOR_GAIN_RATIO = 0.25
GOOD_GAIN_RATIO = 0.75
POOR_GAIN_INCREASE = 2.0  # of the damping
NEGLIGIBLE_STEP_DECREASE = 100.0  # of the damping, after a step whose effect is below rounding
MAX_CORRECTION_COUNT = 4
MAX_CORRECTION_RATIO = 0.5  # of the correction's norm to the step's; a larger one rejects the step
CORRECTION_PASS_COUNT = 2  # of iterative refinement
STATIONARITY_TOLERANCE = 100.0  # of the loss's possible decrease, in units of its rounding error


class _Candidate(NamedTuple):
    step: jax.Array
    residuals: jax.Array  # after the step
    is_nearly_linear: Any = True
    correction_count: Any = 0
    needs_correction: Any = True

    @property
    def loss(self) -> jax.Array:
        return compute_squared_norm(self.residuals)


class _Trial(NamedTuple):
    step: jax.Array
    loss: jax.Array  # after the step
    damping: jax.Array
    next_log_factor: jax.Array
    trial_count: Any = 0
    is_accepted: Any = False
    is_final: Any = False
    is_exhausted: Any = False  # whether no damping can lower the loss measurably


class _Problem(NamedTuple):
    """The nonlinear problem, in the scaled variables of `model`."""

    model: Model
    compute_residuals: Callable[[jax.Array], jax.Array]  # of a step
    step_size: jax.Array
    loss: jax.Array
    loss_noise: jax.Array  # its rounding error


def compute_checked_step(
    model: Model,
    compute_residuals: Callable[[jax.Array], jax.Array],
    params: jax.Array,
    history: History,
    step_size: jax.Array,
) -> History:
    """Tries increasing dampings until a step does not raise the loss. The direction is 0 otherwise.

    Args:
      model: The problem, linearized at `params`.
      compute_residuals: Maps a direction to the residuals at `params` − `step_size` × direction.
      params: (columns,), to estimate the residuals' rounding error.
      history: From the previous step.
      step_size: The learning rate that the caller applies to the direction.
    """
    system, log_factor = model.system, history.log_damping_factor
    loss, noise = compute_squared_norm(system.residuals), _estimate_loss_noise(model, params)
    inverse_unit = 1 / system.unit
    problem = _Problem(
        model,
        lambda v: compute_residuals(system.unscale_step(v)) * inverse_unit,
        step_size,
        loss,
        noise,
    )
    if not damping_rules.is_curve_fit(system.jacobian):
        # Below the reference damping, a network overfits the noise of each new batch.
        norm = system.unit * jnp.sqrt(loss)
        is_same_batch = abs(norm - history.residual_norm) <= SAME_BATCH_TOLERANCE * norm
        log_factor = jnp.where(is_same_batch, log_factor, jnp.maximum(log_factor, 0))
    trial = lax.while_loop(
        lambda trial: ~trial.is_final & (trial.trial_count < MAX_TRIAL_COUNT),
        lambda trial: _run_trial(problem, trial.next_log_factor, trial.trial_count),
        _Trial(jnp.zeros_like(params), loss, loss, log_factor),
    )
    gradient = system.multiply_transposed(system.residuals)
    gradient_decrease = safe_divide(compute_squared_norm(gradient), jnp.trace(system.gram))
    direction = jnp.where(trial.is_accepted, system.unscale_step(trial.step), 0)
    return history._replace(
        direction=jnp.where(jnp.isfinite(gradient_decrease), direction, jnp.nan),
        column_norms=model.column_norms,
        log_damping_factor=trial.next_log_factor,
        damping=system.normalize_damping(trial.damping),
        accepted=trial.is_accepted,
        converged=trial.is_exhausted & (gradient_decrease <= STATIONARITY_TOLERANCE * noise),
        residual_norm=system.unit * jnp.sqrt(jnp.where(trial.is_accepted, trial.loss, loss)),
    )


def _run_trial(problem: _Problem, log_factor: jax.Array, trial_count: jax.Array) -> _Trial:
    model, system, is_first = problem.model, problem.model.system, trial_count == 0
    factorization = system.factorize(model.get_damping(log_factor))
    is_refined = factorization.needs_refinement | (model.fixed_damping is not None)
    pass_count = jnp.where(is_refined, REFINEMENT_PASS_COUNT, 1)
    # Momentum can point uphill, so only the first trial has it.
    prior = None if model.prior is None else is_first * model.prior
    step = system.solve(factorization, system.residuals, prior, pass_count)
    change = system.multiply(step)
    scaled_change = problem.step_size * change
    predicted_decrease = (scaled_change * (2 * system.residuals - scaled_change)).sum()
    # The decrease of the damped model by a full step, which is positive even with momentum.
    effect = compute_squared_norm(change) + factorization.damping * compute_squared_norm(step)
    is_measurable = jnp.minimum(problem.step_size, 1) * effect > problem.loss_noise

    candidate = _Candidate(step, problem.compute_residuals(step))
    if model.fixed_damping is None:
        good_loss = problem.loss - GOOD_GAIN_RATIO * predicted_decrease
        good_loss = jnp.where(is_measurable, good_loss, jnp.inf)
        candidate = _correct_step(problem, factorization, candidate, change, good_loss)
    decrease = problem.loss - candidate.loss
    is_accepted = (decrease >= 0) & (candidate.is_nearly_linear | ~is_measurable)
    is_final = is_accepted | ~is_measurable

    log_changes = [
        (is_first & (effect <= problem.loss_noise), -math.log(NEGLIGIBLE_STEP_DECREASE)),
        (~is_measurable, 0.0),
        (
            decrease > GOOD_GAIN_RATIO * predicted_decrease,
            -math.log(damping_rules.DAMPING_DECREASE),
        ),
        (decrease < POOR_GAIN_RATIO * predicted_decrease, math.log(POOR_GAIN_INCREASE)),
    ]
    next_log_factor = log_factor
    for condition, log_change in reversed(log_changes):  # the first true condition applies
        next_log_factor = jnp.where(condition, log_factor + log_change, next_log_factor)
    rejected_log_factor = model.increase_damping(factorization.damping, step, change)
    is_negligible = ~is_measurable & (effect <= STATIONARITY_TOLERANCE * problem.loss_noise)
    return _Trial(
        step=candidate.step,
        loss=candidate.loss,
        damping=factorization.damping,
        next_log_factor=damping_rules.clip_log_factor(
            jnp.where(is_final, next_log_factor, rejected_log_factor)
        ),
        trial_count=trial_count + 1,
        is_accepted=is_accepted,
        is_final=is_final,
        is_exhausted=is_negligible & (factorization.is_undamped | ~is_first),
    )


def _correct_step(
    problem: _Problem,
    factorization: Factorization,
    initial: _Candidate,
    change: jax.Array,
    good_loss: jax.Array,
) -> _Candidate:
    """Bends the step toward the residuals that the linear model predicts, until `good_loss`.

    The first correction is the geodesic acceleration of Transtrum and Sethna (2012), with the step
    itself as the finite difference. `change` is A times the initial step.
    """
    system, max_squared_norm = (
        problem.model.system,
        MAX_CORRECTION_RATIO**2 * compute_squared_norm(initial.step),
    )
    pass_count = jnp.where(factorization.needs_refinement, CORRECTION_PASS_COUNT, 1)
    inverse_step_size = safe_divide(1, problem.step_size)

    def apply_correction(last: _Candidate) -> _Candidate:
        error = (last.residuals - system.residuals) * inverse_step_size + change
        step = last.step + system.solve(factorization, error, None, pass_count)
        new = _Candidate(step, problem.compute_residuals(step))
        is_small, count = (
            compute_squared_norm(step - initial.step) <= max_squared_norm,
            last.correction_count + 1,
        )
        is_better = is_small & (new.loss < last.loss)
        return _Candidate(
            step=jnp.where(is_better, new.step, last.step),
            residuals=jnp.where(is_better, new.residuals, last.residuals),
            is_nearly_linear=is_small | (count > 1),
            correction_count=count,
            needs_correction=is_better & (new.loss > good_loss) & (count < MAX_CORRECTION_COUNT),
        )

    return lax.while_loop(lambda candidate: candidate.needs_correction, apply_correction, initial)


def _estimate_loss_noise(model: Model, params: jax.Array) -> jax.Array:
    """Returns the rounding error of the scaled loss, if each parameter's term is rounded once."""
    system, eps = model.system, jnp.finfo(params.dtype).eps
    root_count, residual_norm = len(system.residuals) ** 0.5, compute_norm(system.residuals)
    if is_overdetermined(system.jacobian):
        l2_norms = system.metric * jnp.sqrt(system.gram.diagonal())
    else:
        l2_norms = model.column_norms / root_count
    error_norm = eps * compute_norm(l2_norms * params) / system.unit
    return eps * residual_norm**2 + error_norm * (2 * residual_norm / root_count + error_norm)
