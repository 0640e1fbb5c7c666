"""Converts between lists of leaves and real vectors. A complex number counts as two real ones."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tonga_optax._leaf.linalg import safe_divide, safe_sqrt

type Leaves = Sequence[jax.Array]


def flatten_leaves(leaves: Leaves, dtype: Any) -> jax.Array:
    return jnp.concatenate([_split_complex(leaf.ravel()).astype(dtype) for leaf in leaves])


def unflatten_leaves(vector: jax.Array, like: Leaves) -> list[jax.Array]:
    """Inverts `flatten_leaves`, with the shapes and dtypes of `like`."""

    def restore_leaf(piece: jax.Array, leaf: jax.Array) -> jax.Array:
        piece = lax.complex(*jnp.split(piece, 2)) if jnp.iscomplexobj(leaf) else piece
        return piece.reshape(leaf.shape).astype(leaf.dtype)

    pieces = lax.split(vector, [count_real_elements(leaf) for leaf in like])
    return [restore_leaf(piece, leaf) for piece, leaf in zip(pieces, like, strict=True)]


def flatten_rows(rows: Leaves, like: Leaves, dtype: Any) -> list[jax.Array]:
    """Converts gradients (*examples, *leaf) to real matrices (rows, columns), one for each leaf.

    A residual changes by Re(row · step), as for the gradients that JAX returns.
    """

    def flatten_leaf(row: jax.Array, leaf: jax.Array) -> jax.Array:
        matrix = row.reshape(math.prod(row.shape[: row.ndim - leaf.ndim]), leaf.size)
        matrix = _split_complex(matrix.conj() + 0j) if jnp.iscomplexobj(leaf) else matrix.real
        return matrix.astype(dtype)

    return [flatten_leaf(row, leaf) for row, leaf in zip(rows, like, strict=True)]


def count_real_elements(leaf: Any) -> int:
    return leaf.size * (2 if jnp.iscomplexobj(leaf) else 1)


def compute_squared_norm(vector: jax.Array) -> jax.Array:
    return jnp.square(vector).sum()


def compute_norm(vector: jax.Array) -> jax.Array:
    """Returns the L2 norm, also where the squares would overflow or underflow."""
    scale = lax.stop_gradient(abs(vector).sum())
    return scale * safe_sqrt(compute_squared_norm(safe_divide(vector, scale)))


def _split_complex(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
