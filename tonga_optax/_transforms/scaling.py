"""The normalization stages around a preconditioner, which make an optimizer scale-invariant."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tonga_optax import _layout, _tree, _validation
from tonga_optax._layout import BlockAxes, Layout
from tonga_optax._leaf.linalg import abs_square, compute_l1_norm, pad_axes, safe_divide, safe_sqrt
from tonga_optax._tree import ArraySpec, Tree

# Ratios of a gradient's norm to the running RMS of its norms.
CLIP_RATIO = 30.0  # an event rarer than 1 / CLIP_RATIO² exceeds the averaging horizon anyway
OUTLIER_RATIO = 1e4
# Added to a unit's or a row's mean square, as fractions of its matrix's mean square.
UNIT_VARIANCE_FLOOR = 0.01
RELATIVE_EPSILON = 1e-12


class RunningNormState(NamedTuple):
    """State of `scale_by_running_norm`.

    Attributes:
      norms: (3,) for each leaf: the running RMS of its norms, the number of nonzero gradients,
        and a weight that is 1 after an outlier and then decays.
    """

    norms: Tree


class SideRmsState(NamedTuple):
    """State of `scale_by_side_rms`. Axes are named as in `TiedTongaState`.

    Attributes:
      steps: Number of steps taken, saturating.
      entries: (*stack, *entries): the mean square of each row, or of each element of a vector.
      blocks: (*stack, *blocks): the mean square of each column; a placeholder for a vector.
    """

    steps: jax.Array
    entries: Tree
    blocks: Tree


class _MeanSquares(NamedTuple):
    rows: Any
    columns: Any


def scale_by_running_norm(decay: float = 0.999) -> optax.GradientTransformation:
    """Divides each leaf by the running RMS of its norms, which removes the loss's scale.

    The norm is the mean absolute value, and zero gradients are not counted. A gradient is clipped
    at 30 times the running RMS. One above 10,000 times is an outlier, and is scaled to the RMS.

    Args:
      decay: Decay rate of the moving average of the squared norms, in (0, 1]. A short horizon,
        like tight clipping, would bias skewed gradients.

    Returns:
      A transformation whose state is a `RunningNormState`.
    """
    _validation.check_decay(decay)

    def init_fn(params: optax.Params) -> RunningNormState:
        layouts = _layout.resolve_layouts(params, ())
        return _tree.init_state(params, layouts, lambda _: RunningNormState(ArraySpec((3,))))

    def update_fn(updates: optax.Updates, state: Any, params: Any = None) -> Any:
        layouts = _layout.resolve_layouts(updates, ())
        return _tree.map_leaves(
            _normalize_by_running_norm, updates, state, layouts=layouts, hyperparameters=decay
        )

    return optax.GradientTransformation(init_fn, update_fn)


def scale_by_side_rms(
    decay: float = 0.999, *, block_axes: BlockAxes = None
) -> optax.GradientTransformation:
    """Rescales each matrix by a factored estimate of its second moment, as in Adafactor.

    A vector is divided by the running RMS of each element, as in Adam. The output has an RMS of
    about 1.

    Args:
      decay: Decay rate of the moving averages of the row and column mean squares, in (0, 1].
      block_axes: As for `scale_by_tied_tonga`.

    Returns:
      A transformation whose state is a `SideRmsState`.
    """
    _validation.check_decay(decay)

    def make_specs(layout: Layout) -> _MeanSquares:
        if layout.is_matrix:
            return _MeanSquares(*_tree.make_row_and_column_specs(layout))
        return _MeanSquares(ArraySpec((tuple(range(len(layout.shape))),)), ArraySpec())

    def init_fn(params: optax.Params) -> SideRmsState:
        squares = _tree.init_state(params, _layout.resolve_layouts(params, block_axes), make_specs)
        return SideRmsState(_tree.make_counter(), squares.rows, squares.columns)

    def update_fn(updates: optax.Updates, state: Any, params: Any = None) -> Any:
        count = optax.safe_increment(state.steps)
        updates, squares = _tree.map_leaves(
            _normalize_by_factored_rms,
            updates,
            _MeanSquares(state.entries, state.blocks),
            layouts=_layout.resolve_layouts(updates, block_axes),
            hyperparameters=jnp.maximum(1 - decay, 1 / count),
        )
        return updates, SideRmsState(count, squares.rows, squares.columns)

    return optax.GradientTransformation(init_fn, update_fn)


def scale_by_unit_rms(
    rms: float = 1.0, *, block_axes: BlockAxes = None
) -> optax.GradientTransformation:
    """Normalizes each unit of a matrix, then rescales the matrix, or a vector, to a fixed RMS.

    A unit is amplified at most 10 times as much as an average one, and zeros stay zero.

    Args:
      rms: RMS of the output.
      block_axes: As for `scale_by_tied_tonga`.

    Returns:
      A stateless transformation.
    """
    _validation.check_non_negative("rms", rms)

    def update_fn(updates: optax.Updates, params: Any = None) -> Any:
        layouts = _layout.resolve_layouts(updates, block_axes)
        updates, _ = _tree.map_leaves(
            _normalize_units, updates, (), layouts=layouts, hyperparameters=rms
        )
        return updates

    return optax.stateless(update_fn)


def _normalize_by_running_norm(
    gradient: jax.Array, state: RunningNormState, layout: Layout, decay: jax.Array
) -> tuple[jax.Array, RunningNormState]:
    running_rms, count, outlier_weight = state.norms
    norm = compute_l1_norm(gradient) / gradient.size
    # If the first gradient was an outlier, which only the second reveals, the estimate restarts.
    is_restart = (count == 0) | ((count == 1) & (CLIP_RATIO * norm < running_rms))
    running_rms = jnp.where(is_restart, norm, running_rms)
    is_outlier, weight = norm / OUTLIER_RATIO > running_rms, jnp.maximum(1 - decay, 1 / (count + 1))
    # An isolated outlier leaves the estimate unchanged. Recurring ones raise it to their scale.
    ratio = jnp.where(is_outlier, 1 + CLIP_RATIO * outlier_weight, safe_divide(norm, running_rms))
    running_rms *= safe_sqrt(1 + weight * (jnp.minimum(ratio, CLIP_RATIO) ** 2 - 1))
    divisor = jnp.where(is_outlier, norm, jnp.maximum(running_rms, norm / CLIP_RATIO))
    norms = jnp.stack([running_rms, count + 1, jnp.where(is_outlier, 1, decay * outlier_weight)])
    state = RunningNormState(jnp.where(norm == 0, state.norms, norms))
    return safe_divide(gradient, divisor), state


def _normalize_by_factored_rms(
    gradient: jax.Array, state: _MeanSquares, layout: Layout, ema_weight: jax.Array
) -> tuple[jax.Array, _MeanSquares]:
    if not layout.is_matrix:
        squares = state.rows + ema_weight * (abs_square(gradient) - state.rows)
        return gradient * _safe_rsqrt(squares, squares.mean()), state._replace(rows=squares)
    rows, columns = layout.compute_row_and_column_means(abs_square(gradient))
    rows = state.rows + ema_weight * (rows - state.rows)
    columns = state.columns + ema_weight * (columns - state.columns)
    mean = layout.compute_matrix_means(columns)
    row_gains = _safe_rsqrt(safe_divide(rows, pad_axes(mean, rows.ndim)), 1)
    column_gains = _safe_rsqrt(columns, pad_axes(mean, columns.ndim))
    gains = layout.compute_outer_product(row_gains, column_gains)
    return gradient * gains, _MeanSquares(rows, columns)


def _safe_rsqrt(squares: jax.Array, mean_square: Any) -> jax.Array:
    return safe_divide(1, safe_sqrt(squares + RELATIVE_EPSILON * mean_square))


def _normalize_units(
    update: jax.Array, state: tuple[()], layout: Layout, rms: jax.Array
) -> tuple[jax.Array, tuple[()]]:
    def compute_means(array: jax.Array) -> jax.Array:
        return pad_axes(layout.compute_matrix_means(array), array.ndim)

    squares = abs_square(update).mean(layout.entries)
    squared_gains = safe_divide(1, squares + UNIT_VARIANCE_FLOOR * compute_means(squares))
    gains = safe_sqrt(safe_divide(squared_gains, compute_means(squares * squared_gains)))
    return update * jnp.expand_dims(rms * gains, layout.entries), state
