"""The momentum buffer, which Optax calls a trace."""

from typing import Any, NamedTuple

import jax

from tonga_optax import _dtypes, _layout, _tree, _validation
from tonga_optax._layout import Layout
from tonga_optax._tree import Tree
from tonga_optax._xla import Batching


class _TraceState(NamedTuple):
    trace: Tree


class _Hyperparameters(NamedTuple):
    momentum: Any
    gradient_weight: Any


def init_trace(params: Tree, momentum: Any) -> Tree:
    """Returns zeros like `params` in at least float32, or None if `momentum` is None."""
    return None if momentum is None else _dtypes.make_promoted_zeros(params)


def update_trace(
    gradients: Tree,
    trace: Tree,
    momentum: Any,
    *,
    nesterov: bool,
    gradient_weight: Any = 1.0,
    batching: Batching = Batching.NONE,
) -> tuple[Tree, Tree]:
    """Returns the direction, in at least float32, and the new trace, as in `optax.trace`.

    A `gradient_weight` of 1 − `momentum` makes the trace an exponential moving average.
    """
    if momentum is None:
        return gradients, None
    _validation.check_inexact(gradients)
    direction, state = _tree.map_leaves(
        _apply_nesterov if nesterov else _apply_heavy_ball,
        jax.tree.map(_dtypes.promote_to_float32, gradients),
        _TraceState(trace),
        layouts=_layout.resolve_layouts(gradients, ()),
        hyperparameters=_Hyperparameters(momentum, gradient_weight),
        batching=batching,
    )
    return direction, state.trace


def _apply_heavy_ball(
    gradient: jax.Array, state: _TraceState, layout: Layout, hyperparameters: _Hyperparameters
) -> tuple[jax.Array, _TraceState]:
    trace = hyperparameters.gradient_weight * gradient + hyperparameters.momentum * state.trace
    return trace, _TraceState(trace)


def _apply_nesterov(
    gradient: jax.Array, state: _TraceState, layout: Layout, hyperparameters: _Hyperparameters
) -> tuple[jax.Array, _TraceState]:
    _, state = _apply_heavy_ball(gradient, state, layout, hyperparameters)
    lookahead, _ = _apply_heavy_ball(gradient, state, layout, hyperparameters)
    return lookahead, state
