"""Validation of hyperparameters and gradients."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def resolve_size(name: str, value: int | None, default: int) -> int:
    """Returns `value`, a positive integer that determines a shape, or `default` for None."""
    if value is None:
        return default
    check_static(name, value)
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be an integer >= 1, got {value!r}")
    return int(value)


def check_static(name: str, value: Any) -> None:
    if isinstance(value, jax.Array):
        raise ValueError(
            f"{name} determines the shape of the state and must be a Python value, got a JAX "
            f"array. With optax.inject_hyperparams, pass static_args=({name!r},)"
        )


def check_decay(value: Any) -> None:
    _check_number("decay", value, lambda x: 0 < x <= 1, "(0, 1]")


def check_momentum(value: Any, *, optional: bool = False) -> None:
    if value is not None or not optional:
        _check_number("momentum", value, lambda x: 0 <= x < 1, "[0, 1)")


def check_non_negative(name: str, value: Any, *, optional: bool = False) -> None:
    if value is not None or not optional:
        _check_number(name, value, lambda x: 0 <= x < math.inf, "[0, inf)")


def check_non_negative_or_schedule(name: str, value: Any) -> None:
    if not callable(value):
        check_non_negative(name, value)


def check_inexact(updates: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(updates):
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
            raise TypeError(
                f"updates{jax.tree_util.keystr(path)} must have a floating or complex dtype, got "
                f"{dtype}. Remove that leaf from the parameters, or freeze it with optax.partition"
            )


def _check_number(name: str, value: Any, is_valid: Callable[[float], bool], interval: str) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    is_number = np.ndim(value) == 0 and isinstance(value, numbers.Real | jax.Array | np.ndarray)
    if not (is_number and is_valid(float(value))):
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}")
