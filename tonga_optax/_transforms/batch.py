"""The natural gradient over a batch's examples: the paper's section 2, by its equation 12."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from tonga_optax import _dtypes, _tree, _validation, _xla
from tonga_optax._least_squares import arguments, checked, linearize, unchecked, vectors
from tonga_optax._least_squares.damping import History, build_model
from tonga_optax._least_squares.linearize import FunctionGroup, RowGroup
from tonga_optax._least_squares.vectors import Leaves
from tonga_optax._tree import Tree


class BatchTongaState(NamedTuple):
    """State of `scale_by_batch_tonga`. Read a field with `optax.tree.get(state, name)`.

    Attributes:
      count: Number of steps taken, saturating.
      direction: The last direction, like the parameters.
      column_norms: Running maximum of the L1 norms of the Jacobian's columns, like the parameters.
      log_damping_factor: Logarithm of the factor by which the damping has been adapted.
      damping: The last step's λ, as a fraction of the mean eigenvalue of the scaled Gram matrix.
        A value far above 1 means that the step was a short one along the gradient.
      accepted: Whether the last step was taken. Without `residual_fn`, it always is.
      converged: Whether the last step started at a stationary point of its batch's loss, up to
        rounding error. Without `residual_fn`, it is always False.
      residual_norm: L2 norm of the last batch's residuals: after the step with `residual_fn`,
        and before it otherwise.
      prediction: What the linear model predicted for the last step without `residual_fn`.
    """

    count: jax.Array  # type: ignore[assignment]
    direction: Tree
    column_norms: Tree
    log_damping_factor: jax.Array
    damping: jax.Array
    accepted: jax.Array
    converged: jax.Array
    residual_norm: jax.Array
    prediction: tuple[jax.Array, ...]


class _Hyperparameters(NamedTuple):
    step_size: Any
    momentum: Any
    damping: Any

    def cast(self, dtype: Any) -> Self:
        return jax.tree.map(lambda value: jnp.asarray(value, dtype), self)


def scale_by_batch_tonga(
    *,
    damping: float | None = None,
    momentum: float = 0.0,
    step_size: optax.ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes the damped Gauss-Newton direction Jᵀ (J Jᵀ + λ I)⁻¹ r over a batch.

    The residuals r are the terms whose sum of squares is the loss, and the Jacobian J has their
    gradients as its rows. The update has three forms:

    - `update(grads, state, params, residual_fn=residual_fn, batch=batch)` computes r and J from
      `residual_fn(params, example)`, in blocks if J is large. It tries the step first, and returns
      zeros if no trial lowers the batch's loss. `grads` is the gradient of the loss. A leaf whose
      gradient is all zeros, as after `optax.freeze`, is held fixed.
    - `update(rows, state, params, residuals=residuals)` takes r and J. Each leaf of `rows` has the
      axes of `residuals` in front of its own. Complex rows are as JAX returns them, not
      conjugated, and complex residuals must be holomorphic in complex parameters.
    - `update(rows, state, params)` takes the gradients of each example's loss, and a constant for
      r. This is the natural gradient of the paper's section 2.

    For groups of residuals, pass tuples or dicts of functions and batches, or rows and residuals.

    Args:
      damping: A fixed λ, with which the constant r is 1. With `residual_fn`, it is raised while
        steps fail. None adapts λ and scales J's columns, which makes the result independent of the
        units of the loss and of the parameters.
      momentum: Fraction of the last direction that is kept in the directions that J does not
        determine, in [0, 1), as in SPRING (Goldshlager, Abrahamsen and Lin, 2024).
      step_size: The learning rate, a number or a schedule, by which the rest of the chain scales
        the direction; None for 1. It is not applied here, but determines the step that is tried.

    Returns:
      A transformation whose output is like the parameters, and whose state is a `BatchTongaState`.

    Example:
      >>> import jax, jax.numpy as jnp, tonga_optax
      >>> rows = jnp.array([[2.0, 0], [0, 4]])
      >>> optimizer = tonga_optax.scale_by_batch_tonga(damping=0)
      >>> update = jax.jit(optimizer.update)
      >>> print(update(rows, optimizer.init(rows[0]), residuals=jnp.ones(2))[0].round(4))
      [0.5  0.25]
    """
    _validation.check_non_negative("damping", damping, optional=True)
    _validation.check_momentum(momentum)
    step_size = 1.0 if step_size is None else step_size
    _validation.check_non_negative_or_schedule("step_size", step_size)

    def init_fn(params: optax.Params) -> BatchTongaState:
        direction = _dtypes.make_promoted_zeros(params)
        make_zero = functools.partial(jnp.zeros, (), _get_real_dtype(jax.tree.leaves(direction)))
        return BatchTongaState(
            count=_tree.make_counter(),
            direction=direction,
            column_norms=_dtypes.make_promoted_zeros(params),
            log_damping_factor=make_zero(),
            damping=make_zero(),
            accepted=jnp.zeros((), bool),
            converged=jnp.zeros((), bool),
            residual_norm=make_zero(),
            prediction=tuple(make_zero() for _ in unchecked.Prediction._fields),
        )

    def update_fn(
        updates: Tree,
        state: Any,
        params: Any = None,
        *,
        residual_fn: Any = None,
        batch: Tree = None,
        residuals: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, BatchTongaState]:
        arguments.check_argument_names(residuals, residual_fn, extra_args)
        _validation.check_inexact(updates)
        rate = step_size(state.count) if callable(step_size) else step_size
        hyperparameters = _Hyperparameters(rate, momentum, damping)
        param_leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(params)]
        step_fn: Callable[..., BatchTongaState]
        if residual_fn is None:
            row_groups = arguments.group_rows(updates, residuals, state.direction)
            step_fn, inputs, gradients = _take_unchecked_step, row_groups, row_groups[0].rows
        else:
            groups = arguments.group_functions(residual_fn, batch, updates, params)
            step_fn = functools.partial(_take_checked_step, [group.residual_fn for group in groups])
            gradients = [jnp.asarray(leaf) for leaf in jax.tree.leaves(updates)]
            inputs = [gradients, [group.batch for group in groups]]  # type: ignore[list-item]
        if any(leaf.size for leaf in gradients):
            state = _xla.call_with_auto_axes(
                step_fn, inputs, param_leaves, state, hyperparameters, sharded_like=state
            )
        directions = [
            _dtypes.cast_saturating(leaf, like.dtype if like.dtype.itemsize < 4 else leaf.dtype)
            for leaf, like in zip(jax.tree.leaves(state.direction), gradients, strict=True)
        ]
        structure = jax.tree.structure(state.direction if residual_fn is None else updates)
        state = state._replace(count=optax.safe_increment(state.count))
        return jax.tree.unflatten(structure, directions), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@jax.jit
def _take_unchecked_step(
    groups: list[RowGroup], params: Leaves, state: BatchTongaState, options: _Hyperparameters
) -> BatchTongaState:
    like = jax.tree.leaves(state.direction)
    dtype = _get_real_dtype([*like, *groups[0].rows])
    history, options = _flatten_state(state, dtype), options.cast(dtype)
    jacobian, residuals = linearize.join_rows(groups, like, dtype)
    if residuals is None:
        history = unchecked.compute_natural_gradient_step(
            jacobian, history, momentum=options.momentum, damping=options.damping
        )
    else:
        has_params = len(params) == len(like)  # Equinox's may include arrays that are not trained
        vector = vectors.flatten_leaves(params, dtype) if has_params else 0 * history.direction
        history = unchecked.compute_gauss_newton_step(
            jacobian, residuals, vector, history, **options._asdict()
        )
    return _unflatten_state(history, state)


def _take_checked_step(
    functions: list[Callable[..., Any]],
    inputs: Any,
    params: Leaves,
    state: BatchTongaState,
    options: _Hyperparameters,
) -> BatchTongaState:
    (gradients, batches), like = inputs, jax.tree.leaves(state.direction)
    groups, dtype = list(map(FunctionGroup, functions, batches)), _get_real_dtype(like)
    history, options = _flatten_state(state, dtype), options.cast(dtype)
    jacobian, residuals = linearize.linearize_groups(groups, params, dtype)
    vector = vectors.flatten_leaves(params, dtype)
    model = build_model(
        jacobian,
        residuals,
        vector,
        history,
        momentum=options.momentum,
        fixed_damping=options.damping,
        is_trainable=_find_trainable_columns(gradients),
    )

    def compute_residuals(direction: jax.Array) -> jax.Array:
        # As the rest of the chain and `optax.apply_updates` will, with the same rounding.
        directions = vectors.unflatten_leaves(direction, params)
        moved = optax.apply_updates(
            params, [-options.step_size.astype(leaf.dtype) * leaf for leaf in directions]
        )
        return linearize.compute_residuals(groups, moved, dtype)  # type: ignore[arg-type]

    history = checked.compute_checked_step(
        model, compute_residuals, vector, history, options.step_size
    )
    return _unflatten_state(history, state)


def _find_trainable_columns(gradients: Leaves) -> jax.Array:
    """Excludes the leaves whose gradient is zero, unless all are."""
    is_nonzero = jnp.stack([leaf.any() for leaf in gradients])
    sizes = [vectors.count_real_elements(leaf) for leaf in gradients]
    is_trainable = is_nonzero | ~is_nonzero.any()
    return jnp.concatenate([jnp.full(size, is_trainable[i]) for i, size in enumerate(sizes)])


def _get_real_dtype(leaves: Leaves) -> Any:
    return jnp.finfo(jnp.result_type(jnp.float32, *leaves)).dtype


def _flatten_state(state: BatchTongaState, dtype: Any) -> History:
    return History(
        direction=vectors.flatten_leaves(jax.tree.leaves(state.direction), dtype),
        column_norms=vectors.flatten_leaves(jax.tree.leaves(state.column_norms), dtype),
        log_damping_factor=state.log_damping_factor.astype(dtype),
        damping=state.damping,
        accepted=state.accepted,
        converged=state.converged,
        residual_norm=state.residual_norm,
        prediction=unchecked.Prediction(*state.prediction),
    )


def _unflatten_state(history: History, state: BatchTongaState) -> BatchTongaState:
    like, structure = jax.tree.flatten(state.direction)
    trees = {
        name: jax.tree.unflatten(structure, vectors.unflatten_leaves(getattr(history, name), like))
        for name in ("direction", "column_norms")
    }
    fields: dict[str, Any] = history._asdict() | trees | {"prediction": tuple(history.prediction)}
    return jax.tree.map(
        lambda new, old: jnp.asarray(new, old.dtype), state._replace(**fields), state
    )
