"""Builds the residual vector and its Jacobian from the rows, or from the residual function."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tonga_optax._least_squares import vectors
from tonga_optax._least_squares.jacobian import BlockedJacobian, Jacobian, store_blocks
from tonga_optax._least_squares.vectors import Leaves

# The size of one block of rows. Two are held at a time, or one Jacobian of up to twice the size.
MAX_BLOCK_BYTES = 192 * 2**20


class RowGroup(NamedTuple):
    rows: Leaves  # (*examples, *leaf)
    residuals: jax.Array | None  # (*examples,)


class FunctionGroup(NamedTuple):
    residual_fn: Callable[[Leaves, Any], Any]
    batch: Any  # a pytree of arrays (examples, ...)


def join_rows(
    groups: Sequence[RowGroup], like: Leaves, dtype: Any
) -> tuple[Jacobian, jax.Array | None]:
    """Returns the Jacobian and the residuals, or None if there are none."""
    blocks, pieces = [], []
    for rows, residuals in groups:
        blocks.append(vectors.flatten_rows(rows, like, dtype))
        if jnp.iscomplexobj(residuals):  # Im(r) changes by Re(−i row · step)
            blocks.append(vectors.flatten_rows([-1j * row for row in rows], like, dtype))
        pieces += [] if residuals is None else [residuals]
    return store_blocks(blocks), vectors.flatten_leaves(pieces, dtype) if pieces else None


def compute_residuals(groups: Sequence[FunctionGroup], params: Leaves, dtype: Any) -> jax.Array:
    pieces = [
        jax.vmap(_flatten_output(group, dtype), (None, 0))(params, group.batch) for group in groups
    ]
    return vectors.flatten_leaves(pieces, dtype)


def linearize_groups(
    groups: Sequence[FunctionGroup], params: Leaves, dtype: Any
) -> tuple[Jacobian, jax.Array]:
    """Returns the Jacobian and the residuals. Only reverse mode is used, as for `jax.grad`."""
    functions = [_flatten_output(group, dtype) for group in groups]
    shapes = [
        jax.eval_shape(jax.vmap(function, (None, 0)), params, group.batch).shape
        for function, group in zip(functions, groups, strict=True)
    ]
    row_counts = [math.prod(shape) for shape in shapes]
    column_count = sum(map(vectors.count_real_elements, params))
    # The backward pass for one row also holds a cotangent for all of its example's residuals.
    row_bytes = (column_count + max(width for _, width in shapes)) * np.dtype(dtype).itemsize
    if sum(row_counts) * row_bytes <= 2 * MAX_BLOCK_BYTES:
        row_groups = [
            RowGroup(*jax.vmap(functools.partial(_differentiate_example, f, params))(group.batch))
            for f, group in zip(functions, groups, strict=True)
        ]
        jacobian, residuals = join_rows(row_groups, params, dtype)
        assert residuals is not None
        return jacobian, residuals

    def compute_at_vector(vector: jax.Array) -> jax.Array:
        return compute_residuals(groups, vectors.unflatten_leaves(vector, params), dtype)

    residuals, pullback = jax.vjp(compute_at_vector, vectors.flatten_leaves(params, dtype))
    pushforward = jax.linear_transpose(pullback, residuals)
    max_block_size = max(MAX_BLOCK_BYTES // row_bytes, 1)
    block_size = math.ceil(max(row_counts) / math.ceil(max(row_counts) / max_block_size))
    blocks = [(i, start) for i, n in enumerate(row_counts) for start in range(0, n, block_size)]
    branches = [
        functools.partial(_compute_rows, function, params, group.batch, shape, block_size, dtype)
        for function, group, shape in zip(functions, groups, shapes, strict=True)
    ]

    def compute_block(index: jax.Array) -> Leaves:
        group_index, start = jnp.asarray(blocks)[index]
        return lax.switch(group_index, branches, start)

    jacobian = BlockedJacobian(
        shape=(len(residuals), column_count),
        multiply=lambda vector: pushforward((vector,))[0],
        multiply_transposed=lambda vector: pullback(vector)[0],
        compute_block=compute_block,
        is_row=np.array([start + np.arange(block_size) < row_counts[i] for i, start in blocks]),
        dtype=dtype,
    )
    return jacobian, residuals


def _flatten_output(group: FunctionGroup, dtype: Any) -> Callable[[Leaves, Any], jax.Array]:
    def compute_example_residuals(params: Leaves, example: Any) -> jax.Array:
        outputs = jax.tree.leaves(group.residual_fn(params, example))
        return vectors.flatten_leaves([jnp.asarray(output) for output in outputs], dtype)

    return compute_example_residuals


def _differentiate_example(function: Any, params: Leaves, example: Any) -> tuple[Leaves, jax.Array]:
    residuals, pullback = jax.vjp(lambda params: function(params, example), params)
    return jax.vmap(pullback)(jnp.eye(len(residuals), dtype=residuals.dtype))[0], residuals


def _compute_rows(
    function: Any,
    params: Leaves,
    batch: Any,
    shape: tuple[int, int],
    block_size: int,
    dtype: Any,
    start: jax.Array,
) -> Leaves:
    """Returns the rows from `start` for residuals of `shape` (examples, width), zero-padded."""
    example_count, width = shape

    def compute_row(index: jax.Array) -> Leaves:
        example = jax.tree.map(lambda x: x[jnp.minimum(index // width, example_count - 1)], batch)
        cotangent = (jnp.arange(width) == index % width) & (index < example_count * width)
        return jax.vjp(lambda p: function(p, example), params)[1](cotangent.astype(dtype))[0]

    return vectors.flatten_rows(
        jax.vmap(compute_row)(start + jnp.arange(block_size)), params, dtype
    )
