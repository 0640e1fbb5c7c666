"""Validates the arguments of the two calls of `scale_by_batch_tonga`, and splits them by group."""

import traceback
from typing import Any

import jax
import jax.numpy as jnp
import optax

from tonga_optax._least_squares.linearize import FunctionGroup, RowGroup

FUNCTION_USAGE = """Pass the gradient, the function for one example's residuals, and the batch:
  updates, state = optimizer.update(grads, state, params, residual_fn=residual_fn, batch=batch)
For several groups of residuals, pass a tuple or dict of functions and the same of batches."""
ROWS_USAGE = """Or pass one gradient for each residual:
  residuals, rows = jax.vmap(jax.value_and_grad(residual_fn), (None, 0))(params, batch)
  updates, state = optimizer.update(rows, state, params, residuals=residuals)
For several residuals in an example, use jax.jacrev. For several groups, pass a tuple of each.
A group's residuals are one array, with an axis of examples even if there is only one."""
USAGE = f"{FUNCTION_USAGE}\n{ROWS_USAGE}"
FREEZE_USAGE = """To freeze leaves, put optax.freeze before the optimizer:
  optimizer = optax.chain(optax.freeze(is_frozen), tonga_optax.batch_tonga(learning_rate))"""


def check_argument_names(residuals: Any, residual_fn: Any, extra_args: dict[str, Any]) -> None:
    if residuals is not None and residual_fn is not None:
        raise TypeError(f"update takes either residuals or residual_fn, got both. {USAGE}")
    # Other names may be meant for other stages of a chain.
    misspellings = extra_args.keys() & {"residual", "residuals_fn", "residual_function"}
    if residuals is None and residual_fn is None and misspellings:
        raise TypeError(f"update takes residuals or residual_fn, got {min(misspellings)}. {USAGE}")


def group_rows(rows: Any, residuals: Any, like: Any) -> list[RowGroup]:
    _check_not_wrapped(like)
    pieces, structure = jax.tree.flatten(residuals, is_leaf=lambda node: node is None)
    row_trees = _split_groups(structure, rows, "the rows", "residuals")
    groups = [
        RowGroup([jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)], piece)
        for tree, piece in zip(row_trees, pieces, strict=True)
    ]
    shapes = [leaf.shape for leaf in jax.tree.leaves(like)]
    for leaves, piece in groups:
        actual = [leaf.shape for leaf in leaves]
        examples = actual[0][: len(actual[0]) - len(shapes[0])] if actual and shapes else (1,)
        if not examples or 0 in examples or actual != [examples + shape for shape in shapes]:
            raise ValueError(
                "without residual_fn, each leaf of the rows must have a leading axis of examples, "
                f"got shapes {actual[:3]} for parameters of shapes {shapes[:3]}. {USAGE}"
            )
        if piece is not None and actual and jnp.shape(piece) != examples:
            raise ValueError(
                f"residuals must have the shape {examples} of the rows' leading axes, got "
                f"{jnp.shape(piece)}. {USAGE}"
            )
    return groups


def group_functions(residual_fn: Any, batch: Any, grads: Any, params: Any) -> list[FunctionGroup]:
    """Returns groups whose functions take the leaves of `params`."""
    for name, value in {"params": params, "batch": batch}.items():
        if value is None:
            raise ValueError(f"{name} is required with residual_fn, got None. {FUNCTION_USAGE}")
    actual, expected = ([jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (grads, params))
    if actual != expected:
        raise ValueError(
            f"with residual_fn, grads must have the shapes {expected[:3]} of params, got "
            f"{actual[:3]}. {FUNCTION_USAGE}"
        )
    functions, structure = jax.tree.flatten(residual_fn, is_leaf=callable)
    if not functions or not all(map(callable, functions)):
        raise TypeError(f"residual_fn must be callable, got {residual_fn!r}. {FUNCTION_USAGE}")
    batches = _split_groups(structure, batch, "batch", "residual_fn")
    for group_batch in batches:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(group_batch)]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise ValueError(
                "the arrays of batch must share a nonempty leading axis of examples, got shapes "
                f"{shapes[:5]}. {FUNCTION_USAGE}"
            )
    return [
        FunctionGroup(_bind_structure(function, params), jax.tree.map(jnp.asarray, group_batch))
        for function, group_batch in zip(functions, batches, strict=True)
    ]


def _bind_structure(function: Any, params: Any) -> Any:
    def call_with_leaves(leaves: Any, example: Any) -> Any:
        try:
            return function(jax.tree.unflatten(jax.tree.structure(params), leaves), example)
        except Exception as error:
            if not _has_masked_leaves(params):
                raise
            raise ValueError(
                "residual_fn failed on params from which optax.partition or optax.masked has "
                f"removed leaves. {FREEZE_USAGE}"
            ) from error

    return call_with_leaves


def _split_groups(structure: Any, tree: Any, name: str, structure_name: str) -> list[Any]:
    try:
        return structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            f"{name} must be grouped like {structure_name}, as {structure}, got "
            f"{jax.tree.structure(tree)}. {USAGE}"
        ) from error


def _check_not_wrapped(params: Any) -> None:
    """Rejects the wrappers that take the rows for an update of the parameters' shape."""
    if _has_masked_leaves(params):
        raise ValueError(
            "the rows cannot pass through optax.partition or optax.masked, which would give the "
            f"other leaves updates of the rows' shape. {FREEZE_USAGE}"
        )
    # This wrapper leaves no sign in the arguments, and would fail later with a type mismatch.
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    if any(name.startswith("apply_if_finite.") for name in callers):
        raise ValueError(
            "the rows cannot pass through optax.apply_if_finite, which skips a step with zeros of "
            f"the rows' shape. {FUNCTION_USAGE}"
        )


def _has_masked_leaves(tree: Any) -> bool:
    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    return any(map(is_masked, jax.tree.leaves(tree, is_leaf=is_masked)))
