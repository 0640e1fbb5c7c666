"""Helpers for code that runs both in NumPy, without compilation, and under `jax.jit`."""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from tsne_init._util.inputs import Array


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def get_namespace(*trees: object) -> ModuleType:
    """Returns `jax.numpy` if any leaf of `trees` is a JAX array, and `numpy` otherwise."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def to_host[T](tree: T) -> T:
    """Converts the JAX arrays in `tree` to NumPy arrays, unless one of them is traced."""
    return tree if is_traced(tree) else jax.device_get(tree)


def call_on_host(
    function: Callable[..., np.ndarray], shape: tuple[int, ...], *trees: object
) -> Array:
    """Returns `function(*trees)` as float32, through a host callback if an argument is traced."""

    def call_function(*trees: object) -> np.ndarray:
        return function(*jax.device_get(trees)).astype(np.float32)

    if not is_traced(trees):
        return call_function(*trees)
    result_shape = jax.ShapeDtypeStruct(shape, np.float32)
    return jax.pure_callback(
        call_function, result_shape, *jax.lax.stop_gradient(trees), vmap_method="sequential"
    )
