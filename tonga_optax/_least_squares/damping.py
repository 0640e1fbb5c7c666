"""The metric D and the reference damping, which make a step independent of the problem's units.

The damping is λ = exp(`log_damping_factor`) × the reference. The factor adapts between steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tonga_optax._leaf.linalg import safe_divide, safe_sqrt
from tonga_optax._least_squares.jacobian import Jacobian, is_overdetermined
from tonga_optax._least_squares.system import ScaledSystem
from tonga_optax._least_squares.vectors import compute_norm, compute_squared_norm

# Up to this many parameters, each gets its own scale. On a neural network that would amplify the
# steps of saturated units, so larger models only have their outlying columns scaled down.
MAX_CURVE_PARAMETER_COUNT = 20
MAX_COLUMN_RATIO = 10.0  # of a column's norm to the typical one, beyond which it is an outlier
# The running maximum of the column norms decays only while the relative damping is this small.
# A larger one indicates curvature that the columns no longer show, but their past norms may.
MAX_DAMPING_FOR_DECAY = 0.01
COLUMN_NORM_DECAY = 0.5
REFERENCE_DAMPING = 0.1  # times (‖r‖ / radius)², which bounds a step by radius / (2 √0.1)
RADIUS_GROWTH = 2.0  # the radius is at least this times the last direction
DAMPING_INCREASE = 4.0
DAMPING_DECREASE = 3.0
# A residual norm this close to the last step's result, relatively, indicates an unchanged batch.
SAME_BATCH_TOLERANCE = 1e-3


class History(NamedTuple):
    """What one step passes on to the next. The vectors have one element for each column."""

    direction: Any
    column_norms: Any
    log_damping_factor: Any
    damping: Any
    accepted: Any
    converged: Any
    residual_norm: Any
    prediction: Any


class Model(NamedTuple):
    """The linearized problem of one step. `radius` and `prior` are in its scaled variables."""

    system: ScaledSystem
    column_norms: jax.Array  # the running maximum of the L1 norms
    radius: jax.Array
    prior: jax.Array | None  # the momentum term
    reference_damping: jax.Array
    fixed_damping: jax.Array | None

    def get_damping(self, log_factor: jax.Array) -> jax.Array:
        if self.fixed_damping is None:
            return jnp.exp(log_factor) * self.reference_damping
        return self.fixed_damping + jnp.expm1(jnp.maximum(log_factor, 0)) * self.reference_damping

    def increase_damping(self, damping: jax.Array, step: jax.Array, change: jax.Array) -> jax.Array:
        """Returns a log factor that shortens `step`, whose image under A is `change`."""
        # A damping far below the curvature along the step would have no effect on it.
        curvature = safe_divide(compute_squared_norm(change), compute_squared_norm(step))
        damping = jnp.fmax(DAMPING_INCREASE * damping, curvature)
        factor = safe_divide(damping, self.reference_damping)
        return clip_log_factor(jnp.log(factor) if self.fixed_damping is None else jnp.log1p(factor))


def is_curve_fit(jacobian: Jacobian) -> bool:
    return is_overdetermined(jacobian) and jacobian.shape[1] <= MAX_CURVE_PARAMETER_COUNT


def clip_log_factor(log_factor: jax.Array) -> jax.Array:
    limit = -2 * jnp.log(jnp.finfo(log_factor.dtype).eps)
    return jnp.clip(jnp.nan_to_num(log_factor), -limit, limit)


def build_model(
    jacobian: Jacobian,
    residuals: jax.Array,
    params: jax.Array,
    history: History,
    *,
    momentum: Any,
    fixed_damping: Any,
    is_trainable: Any = True,
) -> Model:
    """Scales the problem. `params` (columns,) only serve to estimate the size of a step."""
    finfo = jnp.finfo(residuals.dtype)
    current_norms = jnp.where(is_trainable, jacobian.compute_column_norms(), 0)
    decay = jnp.where(history.damping < MAX_DAMPING_FOR_DECAY, COLUMN_NORM_DECAY, 1)
    column_norms = jnp.maximum(current_norms, decay * history.column_norms)
    residual_norm = compute_norm(residuals)
    if fixed_damping is None and is_curve_fit(jacobian):
        metric = jnp.where(column_norms < finfo.tiny / finfo.eps, 0, column_norms) * is_trainable
        radius = compute_norm(metric * params)
        radius = jnp.where(radius == 0, jacobian.shape[0] ** 0.5 * residual_norm, radius)
        radius = jnp.maximum(radius, RADIUS_GROWTH * compute_norm(metric * history.direction))
        momentum = None  # the batch determines every direction
    else:
        scale = lax.stop_gradient(current_norms.max())
        relative_norms = safe_divide(current_norms, scale)
        weights = jnp.ones_like(params) * is_trainable
        if fixed_damping is None:
            typical_norm = _compute_typical_norm(relative_norms, weights * params)
            threshold = jnp.clip(MAX_COLUMN_RATIO * typical_norm, finfo.eps**2, 1)
            weights *= jnp.maximum(relative_norms / threshold, 1)
            scale *= threshold
        scale = jnp.where(scale == 0, 1, scale)
        metric = scale * weights
        radius = scale * _compute_network_radius(weights * params, weights * history.direction)
    unit = jnp.maximum(residual_norm, finfo.eps * compute_norm(metric * history.direction))
    if fixed_damping is not None:
        # A step that would overflow is shortened instead.
        max_unit = metric.max() * float(finfo.max) ** 0.5
        residuals = jnp.clip(residuals, -max_unit, max_unit)
        unit = jnp.minimum(unit, max_unit)
        root_damping = safe_sqrt(jnp.asarray(fixed_damping, residuals.dtype)) / scale
        fixed_damping = jnp.minimum(jnp.square(root_damping), float(finfo.max) ** 0.75)
    system = ScaledSystem(jacobian, residuals, metric, lax.stop_gradient(unit))
    radius = jnp.maximum(radius / system.unit, finfo.tiny**0.5)
    reference = compute_reference_damping(system, system.residuals, radius)
    prior = None if momentum is None else system.scale_step(momentum * history.direction)
    return Model(system, column_norms, radius, prior, reference, fixed_damping)


def compute_reference_damping(system: ScaledSystem, target: jax.Array, radius: Any) -> jax.Array:
    """Returns the lesser of two dampings that each bound a step by about `radius`."""
    ratio, matrix_norm = compute_norm(target) / radius, safe_sqrt(jnp.trace(system.gram))
    return ratio * jnp.minimum(REFERENCE_DAMPING * ratio, 2 * REFERENCE_DAMPING**0.5 * matrix_norm)


def _compute_typical_norm(column_norms: jax.Array, params: jax.Array) -> jax.Array:
    """Returns the RMS of `column_norms`, weighted by the squared parameters."""
    params = jnp.where(params.any(), params, 1)
    return compute_norm(column_norms * params) / compute_norm(params)


def _compute_network_radius(params: jax.Array, direction: jax.Array) -> jax.Array:
    """Returns 1, the scale of a layer's weights, unless `params` or `direction` differ from it."""
    norm = compute_norm(params)
    radius = jnp.where(norm == 0, 1, jnp.clip(1, norm / params.size**0.5, norm))
    return jnp.maximum(radius, RADIUS_GROWTH * abs(direction).max())
