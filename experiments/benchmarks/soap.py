"""SOAP: Adam in the eigenbasis of Shampoo's factors. Optax has no implementation.

Algorithms 3 and 4 of Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

REFRESH_EVERY = 10
MAX_ROTATED_SIZE = 4096  # as in the paper, a vocabulary axis is not rotated


class MatrixState(NamedTuple):
    """`factors` and `bases` are (left, right) pairs, with None for an axis that is not rotated."""

    mean: jax.Array
    rotated_second_moment: jax.Array
    factors: Any
    bases: Any


def scale_by_soap(
    b1: Any, b2: Any, count_output_axes: Callable[[Any], int]
) -> optax.GradientTransformation:
    """`count_output_axes(path)` is the number of trailing axes that form a leaf's columns."""

    def reshape_to_matrices(tree: Any) -> list[jax.Array]:
        return [
            leaf.reshape(-1, math.prod(leaf.shape[-count_output_axes(path) :]))
            for path, leaf in jax.tree.leaves_with_path(tree)
        ]

    def init(params: Any) -> Any:
        return jnp.zeros((), jnp.int32), [
            _init_matrix_state(matrix) for matrix in reshape_to_matrices(params)
        ]

    def update(gradients: Any, optimizer_state: Any, params: Any = None) -> Any:
        count, states = optimizer_state
        step, leaves = count + 1, reshape_to_matrices(gradients)
        states = [
            _update_factors(state, gradient, b2)
            for state, gradient in zip(states, leaves, strict=True)
        ]
        states = jax.lax.cond(
            count == 0, lambda: list(map(_compute_eigenbases, states)), lambda: states
        )
        results = [
            _apply_rotated_adam(state, gradient, b1, b2, step)
            for state, gradient in zip(states, leaves, strict=True)
        ]
        states = [state for _, state in results]
        is_refresh_step = step % REFRESH_EVERY == 0
        states = jax.lax.cond(
            is_refresh_step, lambda: list(map(_refresh_eigenbases, states)), lambda: states
        )
        updates = jax.tree.unflatten(
            jax.tree.structure(gradients), [direction for direction, _ in results]
        )
        # The first step only initializes the bases: its rotated gradient is mostly rounding error.
        updates = jax.tree.map(
            lambda direction, gradient: (count > 0) * direction.reshape(gradient.shape),
            updates,
            gradients,
        )
        return updates, (step, states)

    return optax.GradientTransformation(init, update)


def _init_matrix_state(matrix: jax.Array) -> MatrixState:
    is_vector = len(matrix) == 1
    bases = [
        None if is_vector or size > MAX_ROTATED_SIZE else jnp.eye(size) for size in matrix.shape
    ]
    zeros = jnp.zeros_like(matrix)
    return MatrixState(zeros, zeros, optax.tree.zeros_like(bases), bases)


def _rotate(x: jax.Array, left: Any, right: Any) -> jax.Array:
    x = x if left is None else left.T @ x
    return x if right is None else x @ right


def _update_factors(state: MatrixState, gradient: jax.Array, b2: Any) -> MatrixState:
    factors = [
        None if factor is None else b2 * factor + (1 - b2) * (side @ side.T)
        for factor, side in zip(state.factors, (gradient, gradient.T), strict=True)
    ]
    return state._replace(factors=factors)


def _apply_rotated_adam(
    state: MatrixState, gradient: jax.Array, b1: Any, b2: Any, step: jax.Array
) -> tuple[jax.Array, MatrixState]:
    mean = b1 * state.mean + (1 - b1) * gradient
    second_moment = (
        b2 * state.rotated_second_moment + (1 - b2) * _rotate(gradient, *state.bases) ** 2
    )
    rotated = (
        _rotate(mean, *state.bases)
        / (1 - b1**step)
        / (jnp.sqrt(second_moment / (1 - b2**step)) + 1e-8)
    )
    update = _rotate(rotated, *jax.tree.map(jnp.transpose, state.bases))
    return update, state._replace(mean=mean, rotated_second_moment=second_moment)


def _compute_eigenbases(state: MatrixState) -> MatrixState:
    return state._replace(
        bases=jax.tree.map(lambda factor: jnp.linalg.eigh(factor)[1][:, ::-1], state.factors)
    )


def _refresh_eigenbases(state: MatrixState) -> MatrixState:
    """Takes one power iteration, and sorts the bases and the second moment by eigenvalue."""
    second_moment, bases = state.rotated_second_moment, list(state.bases)
    for axis, (factor, basis) in enumerate(zip(state.factors, state.bases, strict=True)):
        if factor is not None:
            products = factor @ basis
            order = jnp.argsort(-(basis * products).sum(0))
            second_moment, bases[axis] = (
                second_moment.take(order, axis),
                jnp.linalg.qr(products[:, order])[0],
            )
    return state._replace(rotated_second_moment=second_moment, bases=bases)
