"""Maps the mathematics of one leaf over a pytree of parameters.

A transformation's state is a named tuple of pytrees, each like the parameters. The function for
one leaf takes and returns the same named tuple, with that leaf's arrays as its fields.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tonga_optax import _boxes, _dtypes, _layout, _validation, _xla
from tonga_optax._layout import Axes, Layout
from tonga_optax._xla import Batching

type Tree = Any


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array of a leaf's state. In `dims`, a tuple names axes of the leaf; an int, a length."""

    dims: tuple[Axes | int, ...] = ()
    is_real: bool = True  # real even if the leaf is complex

    @property
    def source_axes(self) -> list[int | None]:
        """For each axis of the array, the leaf's axis that it corresponds to, or None."""
        return [axis for dim in self.dims for axis in (dim if isinstance(dim, tuple) else [None])]


class _Leaf(NamedTuple):
    update: Any
    state: Any
    inputs: dict[str, Any]


def make_counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def make_row_and_column_specs(layout: Layout) -> tuple[ArraySpec, ArraySpec]:
    """Specifies one number for each row and one for each column; placeholders for a vector."""
    if not layout.is_matrix:
        return ArraySpec(), ArraySpec()
    return ArraySpec((layout.stack, layout.entries)), ArraySpec((layout.stack, layout.blocks))


def init_state[State](
    params: Tree, layouts: Sequence[Layout], make_specs: Callable[[Layout], State]
) -> State:
    """Returns zeros in at least float32, sharded and boxed like `params`.

    Args:
      params: The parameters.
      layouts: One for each leaf of `params`.
      make_specs: Returns a leaf's state with an `ArraySpec` in place of each array.
    """
    nodes, params_structure = jax.tree.flatten(params, is_leaf=_boxes.is_box)
    placeholders, state_structure = jax.tree.flatten(make_specs(_layout.make_last_axis_layout(())))
    remaining_layouts = iter(layouts)

    def init_node(node: Any) -> list[Any]:
        if not (leaves := jax.tree.leaves(node)):  # an empty box
            return [node] * len(placeholders)
        specs = tuple(jax.tree.leaves(make_specs(next(remaining_layouts))))
        arrays = _make_zeros(jnp.zeros_like(leaves[0]), specs)
        return [
            _boxes.wrap_with_metadata(node, array, spec.source_axes)
            for array, spec in zip(arrays, specs, strict=True)
        ]

    node_states = [init_node(node) for node in nodes]
    fields = [
        jax.tree.unflatten(params_structure, [arrays[index] for arrays in node_states])
        for index in range(len(placeholders))
    ]
    return jax.tree.unflatten(state_structure, fields)


def map_leaves[State](
    function: Callable[..., tuple[jax.Array, State]],
    updates: Tree,
    state: State,
    *,
    layouts: Sequence[Layout],
    hyperparameters: Any = None,
    matrices_only: bool = False,
    batching: Batching = Batching.VECTORIZED,
    **inputs: Tree,
) -> tuple[Tree, State]:
    """Calls `function(update, state, layout, hyperparameters, **inputs)` on each leaf.

    Args:
      function: Returns the leaf's new update and state. It computes in at least float32, and its
        results are cast back to the dtypes of its arguments.
      updates: The gradients, or the output of the previous stage.
      state: A named tuple of pytrees like `updates`, or of such named tuples; `()` for no state.
      layouts: One for each leaf of `updates`.
      hyperparameters: A pytree of scalars that all leaves share.
      matrices_only: Whether vectors and scalars pass through unchanged.
      batching: How leaves of equal shape are compiled. It does not affect the result.
      **inputs: Further pytrees like `updates`, which are only read.

    Returns:
      The new updates and the new state.
    """
    _validation.check_inexact(updates)
    if not layouts:
        return updates, state
    leaves, merge_leaves = _split_leaves(_Leaf(updates, state, inputs))
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    trainable = [index for index, leaf in enumerate(leaves) if leaf.update is not None]
    for index, layout in zip(trainable, layouts, strict=True):
        update = leaves[index].update
        if jnp.size(update) and (layout.is_matrix or not matrices_only):
            group_id = index if batching is Batching.NONE else None
            groups[layout, jax.typeof(update), group_id].append(index)
    for (layout, _, _), indices in groups.items():
        group = [leaves[index] for index in indices]
        results = _apply_to_group(function, layout, batching, hyperparameters, group)
        for index, (update, leaf_state) in zip(indices, results, strict=True):
            leaves[index] = leaves[index]._replace(update=update, state=leaf_state)
    merged = merge_leaves(leaves)
    return merged.update, merged.state


def _split_leaves(trees: _Leaf) -> tuple[list[_Leaf], Callable[[list[_Leaf]], _Leaf]]:
    """Transposes pytrees into one `_Leaf` of arrays for each leaf, and returns the inverse too.

    The pytrees are matched by the order of their leaves, since NNX boxes some and not others.
    """
    # None counts as a leaf: it is Equinox's gradient for an array that is not trained.
    flatten = functools.partial(jax.tree.flatten, is_leaf=lambda node: node is None)
    leaf_count = len(flatten(trees.update)[0])

    def is_like_params(node: Any) -> bool:
        is_container = any(node is outer for outer in (trees, trees.state, trees.inputs))
        return not is_container and len(flatten(node)[0]) == leaf_count

    fields, outer_structure = jax.tree.flatten(trees, is_leaf=is_like_params)
    columns, structures = zip(*map(flatten, fields), strict=True)
    if any(len(column) != leaf_count for column in columns):
        raise ValueError(
            f"updates must have the structure of the parameters that were passed to init, got "
            f"{jax.tree.structure(trees.update)}"
        )

    def merge_leaves(leaves: list[_Leaf]) -> _Leaf:
        columns = zip(*(flatten(leaf)[0] for leaf in leaves), strict=True)
        return jax.tree.unflatten(outer_structure, map(jax.tree.unflatten, structures, columns))

    rows = zip(*columns, strict=True)
    return [jax.tree.unflatten(outer_structure, row) for row in rows], merge_leaves


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply_to_group(
    function: Any, layout: Layout, batching: Batching, hyperparameters: Any, group: list[_Leaf]
) -> list[tuple[jax.Array, Any]]:
    def apply_to_leaf(hyperparameters: Any, leaf: _Leaf) -> tuple[jax.Array, Any]:
        update, state, inputs = jax.tree.map(_dtypes.promote_to_float32, leaf)
        cast_scalar = functools.partial(_dtypes.cast_if_floating, dtype=update.real.dtype)
        hyperparameters = jax.tree.map(cast_scalar, hyperparameters)
        update, state = function(update, state, layout, hyperparameters, **inputs)
        update = _dtypes.cast_saturating(update, leaf.update.dtype)
        return update, optax.tree.cast_like(state, leaf.state)

    def apply_to_all(hyperparameters: Any, group: list[_Leaf]) -> list[tuple[jax.Array, Any]]:
        apply = functools.partial(apply_to_leaf, hyperparameters)
        return _xla.map_equal_leaves(apply, group, batching)

    outputs = [(leaf.update, leaf.state) for leaf in group]
    return _xla.call_with_auto_axes(apply_to_all, hyperparameters, group, sharded_like=outputs)


@functools.partial(jax.jit, static_argnums=1)
def _make_zeros(leaf_zeros: jax.Array, specs: tuple[ArraySpec, ...]) -> list[jax.Array]:
    """Derives each array from `leaf_zeros` by sums and broadcasts, which propagate its sharding."""

    def make_array(spec: ArraySpec) -> jax.Array:
        leaf_axes = [axis for axis in spec.source_axes if axis is not None]
        array = _dtypes.promote_to_float32(leaf_zeros)
        array = array.real if spec.is_real else array
        array = array.sum([axis for axis in range(array.ndim) if axis not in leaf_axes])
        array = array.transpose([sorted(leaf_axes).index(axis) for axis in leaf_axes])
        array = jax.lax.broadcast(array, [dim for dim in spec.dims if isinstance(dim, int)])
        new_axes = [index for index, axis in enumerate(spec.source_axes) if axis is None]
        return jnp.moveaxis(array, range(len(new_axes)), new_axes)

    return [make_array(spec) for spec in specs]
