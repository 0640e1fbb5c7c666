"""Conversions between the gradients' dtypes and those in which statistics are computed."""

from typing import Any

import jax
import jax.numpy as jnp


def promote_to_float32(leaf: Any) -> jax.Array:
    """Casts half precision to float32, and leaves wider dtypes unchanged."""
    return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))


def make_promoted_zeros(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: promote_to_float32(jnp.zeros_like(leaf)), tree)


def cast_saturating(x: jax.Array, dtype: Any) -> jax.Array:
    """Casts `x` to `dtype`, replacing an overflow by the largest finite value."""
    limit = float(jnp.finfo(dtype).max)
    if jnp.iscomplexobj(x):
        return jax.lax.complex(*(jnp.clip(part, -limit, limit) for part in (x.real, x.imag)))
    return jnp.clip(x, -limit, limit).astype(dtype)


def cast_tree_like(tree: Any, like: Any) -> Any:
    """Casts each leaf of `tree` to the dtype of the same leaf of `like`, saturating."""

    def cast_leaf(leaf: jax.Array, other: jax.Array) -> jax.Array:
        dtype = jnp.result_type(other)
        return leaf if jnp.result_type(leaf) == dtype else cast_saturating(leaf, dtype)

    return jax.tree.map(cast_leaf, tree, like)


def cast_if_floating(scalar: jax.Array, dtype: Any) -> jax.Array:
    return scalar.astype(dtype) if jnp.issubdtype(scalar.dtype, jnp.floating) else scalar
