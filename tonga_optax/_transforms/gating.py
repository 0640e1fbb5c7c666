"""Applies a preconditioner to the momentum, gated by how stationary the gradients are.

A gate is a weight in [0, 1] for a row or column of a matrix. An element gets the preconditioned
momentum where the product of its two gates is 1, and the plain momentum where it is 0. A column is
a unit's weights, whichever axis holds them. Gradients are *stationary* if their norms are not
heavy-tailed; that gate for the whole matrix is a factor of its column gates.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tonga_optax import _dtypes, _layout, _tree, _validation
from tonga_optax._layout import BlockAxes, Layout
from tonga_optax._leaf.linalg import abs_square, pad_axes, safe_divide, safe_sqrt
from tonga_optax._transforms.trace import init_trace, update_trace
from tonga_optax._tree import ArraySpec, Tree
from tonga_optax._xla import Batching

INITIAL_HORIZON = 8  # 1 / (1 − momentum) at step 0
STEPS_PER_HORIZON_INCREMENT = 50
NOISE_MOMENTUM_RMS = 0.3  # about the largest RMS of the momentum of unit-variance noise
STATISTICS_DECAY = 0.99
# A gate rises linearly from 0 to 1 over these ranges. A matrix's stationarity is (E‖g‖)² / E‖g‖².
# A row's or column's activity is the mean of its RMS relative to the matrix's, capped at 1.
STATIONARITY_RANGE = (0.5, 0.8)
ACTIVITY_RANGE = (0.25, 0.5)


class MomentumState(NamedTuple):
    """State of `precondition_momentum`. Axes are named as in `TiedTongaState`.

    Attributes:
      steps: Number of steps taken, saturating.
      momentum: Exponential moving average (EMA) of the gradients, like the parameters.
      norms: (*stack, 3): the last gradient's RMS, the EMA of its square, and the EMA of the
        product of consecutive values.
      entries: (*stack, *entries): the EMA of each row's RMS relative to the matrix's, capped at 1.
      blocks: (*stack, *blocks): the same for each column.
      inner: State of the preconditioner.
    """

    steps: jax.Array
    momentum: Tree
    norms: Tree
    entries: Tree
    blocks: Tree
    inner: Any


class _GateState(NamedTuple):
    norms: Any
    row_activity: Any
    column_activity: Any
    row_gates: Any = None  # outputs only: the gates are not stored between steps
    column_gates: Any = None


class _Hyperparameters(NamedTuple):
    step: jax.Array
    beta: jax.Array


def precondition_momentum(
    inner: optax.GradientTransformation,
    *,
    momentum: float = 0.95,
    mu_dtype: Any = None,
    block_axes: BlockAxes = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes Nesterov momentum, and applies `inner` to it where the gradients are stationary.

    A preconditioner that adapts within a few steps follows the most frequent gradients, not their
    mean. It is therefore gated off for a matrix whose gradient norms are heavy-tailed, as with
    rare classes, and for rarely updated rows and columns. Those, and vectors, get the plain
    momentum.

    The gradients should have an RMS of about 1. Where they are so correlated that the momentum's
    RMS exceeds 0.3, the output of `inner` grows in proportion, as Adam's steps do.

    Args:
      inner: The preconditioner. It receives the momentum with Nesterov's lookahead applied twice,
        and the extra argument `gradients`.
      momentum: Decay rate of the moving average of the gradients, in [0, 1). Step t uses
        min(`momentum`, 1 − 1 / (8 + t / 50)).
      mu_dtype: Storage dtype of the momentum; None for at least float32.
      block_axes: As for `scale_by_tied_tonga`.

    Returns:
      A transformation whose state is a `MomentumState`.
    """
    _validation.check_momentum(momentum)
    preconditioner = optax.with_extra_args_support(inner)

    def make_specs(layout: Layout) -> _GateState:
        return _GateState(ArraySpec((layout.stack, 3)), *_tree.make_row_and_column_specs(layout))

    def init_fn(params: optax.Params) -> MomentumState:
        gating = _tree.init_state(params, _layout.resolve_layouts(params, block_axes), make_specs)
        return MomentumState(
            steps=_tree.make_counter(),
            momentum=optax.tree.cast(init_trace(params, momentum), mu_dtype),
            norms=gating.norms,
            entries=gating.row_activity,
            blocks=gating.column_activity,
            inner=inner.init(params),
        )

    def update_fn(updates: Tree, state: Any, params: Any = None, **extra_args: Any) -> Any:
        count = optax.safe_increment(state.steps)
        layouts = _layout.resolve_layouts(updates, block_axes)
        horizon = INITIAL_HORIZON + count / STEPS_PER_HORIZON_INCREMENT
        beta = jnp.minimum(momentum, 1 - 1 / horizon)
        direction, trace = update_trace(
            updates,
            state.momentum,
            beta,
            nesterov=True,
            gradient_weight=1 - beta,
            batching=Batching.ELEMENTWISE,
        )
        gated, gating = _tree.map_leaves(
            _gate_momentum,
            direction,
            # The last two arguments only give the shapes and dtypes of the gates.
            _GateState(state.norms, state.entries, state.blocks, state.entries, state.blocks),
            layouts=layouts,
            hyperparameters=_Hyperparameters(count, beta),
            matrices_only=True,
            gradient=updates,
        )
        preconditioned, inner_state = preconditioner.update(
            gated, state.inner, params, **extra_args | {"gradients": updates}
        )
        direction, _ = _tree.map_leaves(
            _blend_directions,
            direction,
            (),
            layouts=layouts,
            matrices_only=True,
            batching=Batching.VECTORIZED_FINAL,
            preconditioned=preconditioned,
            row_gates=gating.row_gates,
            column_gates=gating.column_gates,
        )
        state = MomentumState(
            count, trace, gating.norms, gating.row_activity, gating.column_activity, inner_state
        )
        return _dtypes.cast_tree_like(direction, updates), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _gate_momentum(
    direction: jax.Array,
    state: _GateState,
    layout: Layout,
    hyperparameters: _Hyperparameters,
    *,
    gradient: jax.Array,
) -> tuple[jax.Array, _GateState]:
    """Updates the statistics with `gradient`, and returns the preconditioner's gated input."""
    count, beta = hyperparameters
    previous_rms, mean_square, mean_product = jnp.unstack(state.norms, axis=-1)
    weight = jnp.maximum(1 - STATISTICS_DECAY, 1 / count).astype(previous_rms.dtype)
    row_rms, column_rms = map(safe_sqrt, layout.compute_row_and_column_means(abs_square(gradient)))
    rms = safe_sqrt(layout.compute_matrix_means(jnp.square(column_rms)))
    # Products of consecutive norms estimate (E‖g‖)² without mistaking a trend for heavy tails.
    mean_product += weight * (rms * jnp.where(count == 1, rms, previous_rms) - mean_product)
    mean_square += weight * (rms**2 - mean_square)

    def update_gates(activity: jax.Array, axis_rms: jax.Array) -> tuple[jax.Array, jax.Array]:
        relative_rms = jnp.minimum(safe_divide(axis_rms, pad_axes(rms, axis_rms.ndim)), 1)
        activity += weight * (relative_rms - activity)
        return activity, _apply_ramp(activity, ACTIVITY_RANGE) * (axis_rms != 0)

    row_activity, row_gates = update_gates(state.row_activity, row_rms)
    column_activity, column_gates = update_gates(state.column_activity, column_rms)
    matrix_gates = _apply_ramp(safe_divide(mean_product, mean_square), STATIONARITY_RANGE)
    column_gates *= pad_axes(matrix_gates, column_gates.ndim)
    lookahead = beta * direction + (1 - beta) * gradient
    norms = jnp.stack([rms, mean_square, mean_product], -1)
    state = _GateState(norms, row_activity, column_activity, row_gates, column_gates)
    return layout.compute_outer_product(row_gates, column_gates) * lookahead, state


def _blend_directions(
    direction: jax.Array,
    state: tuple[()],
    layout: Layout,
    hyperparameters: None,
    *,
    preconditioned: jax.Array,
    row_gates: jax.Array,
    column_gates: jax.Array,
) -> tuple[jax.Array, tuple[()]]:
    compute_means = layout.compute_matrix_means
    gates = layout.compute_outer_product(row_gates, column_gates)
    # The preconditioner concentrates a whole matrix's step in the elements with nonzero gates.
    gate_rms = safe_sqrt(compute_means(row_gates**2) * compute_means(column_gates**2))
    momentum_rms = safe_sqrt(compute_means(abs_square(gates * direction)))
    scale = pad_axes(jnp.maximum(gate_rms, momentum_rms / NOISE_MOMENTUM_RMS), direction.ndim)
    return direction + gates * (scale * preconditioned - direction), state


def _apply_ramp(x: jax.Array, bounds: tuple[float, float]) -> jax.Array:
    lower, upper = bounds
    return jnp.clip((x - lower) / (upper - lower), 0, 1)
