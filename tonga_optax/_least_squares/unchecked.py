"""A step from stored rows. It cannot be tried, so the next call's residuals judge it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tonga_optax._leaf.linalg import safe_divide, safe_sqrt
from tonga_optax._least_squares import damping as damping_rules
from tonga_optax._least_squares.damping import SAME_BATCH_TOLERANCE, History, Model
from tonga_optax._least_squares.jacobian import Jacobian
from tonga_optax._least_squares.system import ScaledSystem
from tonga_optax._least_squares.vectors import compute_norm, compute_squared_norm

# A prediction is confirmed if the residual norm is within this fraction of the predicted decrease,
# plus `SAME_BATCH_TOLERANCE`. On a new batch that happens only by chance.
PREDICTION_TOLERANCE = 0.05
# The loss's slope along the last direction, as fractions of the slope before the step.
SLOPE_TOLERANCE = 0.25
OVERSHOOT_SLOPE = -0.5
MIN_DAMPING_EFFECT = 0.03  # λ ‖v‖² / ‖A v‖², below which a smaller λ would gain nothing
DAMPING_RELAXATION = 1.5  # the decrease after a step that could not be judged
SIGNIFICANT_RISE = 2.0  # of the residual norm
MAX_CURVE_STEP = 2.0  # in radii
# Without residuals: the norm of the constant y over the RMS norm of the rows, and the radius.
CONSTANT_TARGET_NORM = 1.0
NATURAL_GRADIENT_RADIUS = 0.1


class Prediction(NamedTuple):
    """What the linear model predicted for the last step from stored rows."""

    residual_norm: Any
    initial_slope: Any  # rᵀ J φ / ‖r‖ for the direction φ, before the step
    final_slope: Any  # the same with the predicted r in the numerator
    confirmed_log_factor: Any  # the log damping factor to use if the prediction holds
    overshot_log_factor: Any  # and if the step was too long


def compute_gauss_newton_step(
    jacobian: Jacobian,
    residuals: jax.Array,
    params: jax.Array,
    history: History,
    *,
    step_size: Any,
    momentum: Any,
    damping: Any,
) -> History:
    model = damping_rules.build_model(
        jacobian, residuals, params, history, momentum=momentum, fixed_damping=damping
    )
    system, residual_norm = model.system, compute_norm(residuals)
    log_factor = jnp.zeros_like(residual_norm)
    if damping is None:
        log_factor = jax.lax.stop_gradient(_adapt_log_factor(model, residual_norm, history))
    factorization = system.factorize(model.get_damping(log_factor))
    step = system.solve(factorization, system.residuals, model.prior)
    if damping is None and damping_rules.is_curve_fit(jacobian):
        step /= jnp.maximum(compute_norm(step) / (MAX_CURVE_STEP * model.radius), 1)
    change = system.multiply(step)
    predicted = system.residuals - step_size * change
    slope_unit = system.unit * safe_divide(system.unit, residual_norm)
    damping_term = factorization.damping * compute_squared_norm(step)
    is_damped = damping_term > MIN_DAMPING_EFFECT * compute_squared_norm(change)
    prediction = Prediction(
        residual_norm=system.unit * compute_norm(predicted),
        initial_slope=slope_unit * (system.residuals * change).sum(),
        final_slope=slope_unit * (predicted * change).sum(),
        confirmed_log_factor=log_factor - is_damped * math.log(damping_rules.DAMPING_DECREASE),
        overshot_log_factor=model.increase_damping(factorization.damping, step, change),
    )
    return History(
        direction=system.unscale_step(step),
        column_norms=model.column_norms,
        log_damping_factor=log_factor,
        damping=system.normalize_damping(factorization.damping),
        accepted=True,
        converged=False,
        residual_norm=residual_norm,
        prediction=jax.lax.stop_gradient(prediction),
    )


def compute_natural_gradient_step(
    jacobian: Jacobian, history: History, *, momentum: Any, damping: Any
) -> History:
    """Solves for a constant y, since the rows are the gradients of each example's loss."""
    row_count, ones = jacobian.shape[0], jnp.ones(jacobian.shape[0], history.direction.dtype)
    if damping is None:
        scale = jax.lax.stop_gradient(jacobian.compute_column_norms().max())
        scale = jnp.where(scale == 0, 1, scale)
        system = ScaledSystem(jacobian, 0 * ones, jnp.full_like(history.direction, scale), scale)
        target = ones * CONSTANT_TARGET_NORM * safe_sqrt(jnp.trace(system.gram)) / row_count
        value = damping_rules.compute_reference_damping(system, target, NATURAL_GRADIENT_RADIUS)
    else:
        model = damping_rules.build_model(
            jacobian, ones, history.direction, history, momentum=momentum, fixed_damping=damping
        )
        system, target, value = model.system, model.system.residuals, model.get_damping(0 * ones[0])
    step = system.solve(
        system.factorize(value), target, system.scale_step(momentum * history.direction)
    )
    return history._replace(
        direction=system.unscale_step(step), damping=system.normalize_damping(value), accepted=True
    )


def _adapt_log_factor(model: Model, residual_norm: jax.Array, history: History) -> jax.Array:
    """Lowers the damping after a confirmed prediction, and raises it after an overshoot."""
    system, prediction, log_factor = model.system, history.prediction, history.log_damping_factor
    predicted_decrease = abs(history.residual_norm - prediction.residual_norm)
    tolerance = PREDICTION_TOLERANCE * predicted_decrease + SAME_BATCH_TOLERANCE * residual_norm
    is_confirmed = abs(residual_norm - prediction.residual_norm) <= tolerance
    change = system.multiply(system.scale_step(history.direction))
    slope_unit = system.unit * safe_divide(system.unit, history.residual_norm)
    slope = slope_unit * (system.residuals * change).sum()
    # The slope reveals curvature that the linear model lacks long before the loss does.
    is_linear = slope >= prediction.final_slope - SLOPE_TOLERANCE * prediction.initial_slope
    has_overshot = (slope < OVERSHOOT_SLOPE * prediction.initial_slope) & (
        is_confirmed | (residual_norm > history.residual_norm)
    )
    relaxed, increased = log_factor - math.log(DAMPING_RELAXATION), prediction.overshot_log_factor
    # A small rise on a changed batch may be noise, and must not undo many decreases at once.
    is_certain = is_confirmed | (residual_norm > SIGNIFICANT_RISE * history.residual_norm)
    increased = jnp.where(
        is_certain, increased, log_factor + math.log(damping_rules.DAMPING_INCREASE)
    )
    if not damping_rules.is_curve_fit(system.jacobian):
        # On changing batches a network keeps the reference damping, and would overfit with less.
        relaxed = jnp.minimum(log_factor + math.log(DAMPING_RELAXATION), 0)
        increased = jnp.minimum(increased, 0)
    adapted = jnp.where(is_linear, prediction.confirmed_log_factor, log_factor)
    adapted = jnp.where(has_overshot, increased, jnp.where(is_confirmed, adapted, relaxed))
    return damping_rules.clip_log_factor(jnp.where(history.residual_norm > 0, adapted, log_factor))
