"""The state of the descent, and its conversion to and from the arrays that a result stores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tsne_init._descent.optimizer import DeltaBarDeltaState
from tsne_init._util import inputs
from tsne_init._util.inputs import Array


class DescentState(NamedTuple):
    """Exactly one of the two optimizer states is not None. Files store the fields in this order."""

    y: Array  # (n_components, n_samples)
    default_optimizer_state: Any  # of `delta_bar_delta`, for parameters shaped like y
    custom_optimizer_state: Any  # for parameters (n_samples, n_components)
    repulsion: Array  # (n_components, n_samples): the latest repulsive force, divided by Z

    @classmethod
    def create(cls, y0: Array, optimizer: optax.GradientTransformation | None) -> "DescentState":
        """Returns the initial state for y0 (n_samples, n_components)."""
        zeros = np.zeros(y0.shape[::-1], y0.dtype)  # `jnp.zeros` would compile a program
        if optimizer is not None:
            return cls(y0.T, None, optimizer.init(jnp.asarray(y0)), zeros)
        count: Any = np.zeros((), np.int32)
        return cls(y0.T, DeltaBarDeltaState(count, zeros, zeros + 1), None, zeros)

    def map_points(self, function: Callable[[np.ndarray], np.ndarray]) -> "DescentState":
        """Applies `function` on the host to each array shaped like y, but not a custom state."""
        state = jax.device_get(self._replace(custom_optimizer_state=None))
        state = jax.tree.map(lambda array: function(array) if array.ndim else array, state)
        return state._replace(custom_optimizer_state=self.custom_optimizer_state)

    def permute_points(self, permutation: np.ndarray | None) -> "DescentState":
        """Returns the state in which point `permutation[i]` has become point i."""
        if permutation is None:
            return self
        return self.map_points(lambda array: array.take(permutation, 1))

    def to_arrays(self) -> list[np.ndarray]:
        """Returns host copies of the embedding (n_samples, n_components) and all other arrays."""
        state = jax.tree.map(_convert_to_numpy, self)._transpose_arrays()
        return [np.array(array, order="C") for array in jax.tree.leaves(state)]

    def restore_arrays(self, arrays: list[np.ndarray]) -> "DescentState":
        """Inverts `to_arrays`. `self` gives the structure, so it must be of the same optimizer."""
        templates, structure = jax.tree.flatten(self)
        state = jax.tree.unflatten(structure, map(_restore_dtype, arrays, templates))
        return state._transpose_arrays()

    def _transpose_arrays(self) -> "DescentState":
        optimizer_state = jax.tree.map(np.transpose, self.default_optimizer_state)
        return self._replace(y=self.y.T, default_optimizer_state=optimizer_state)


def _convert_to_numpy(array: Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if inputs.is_prng_key(array) else array)


def _restore_dtype(array: Array, template: Array) -> Array:
    """An optimizer may hold PRNG keys or bfloat16, which a NumPy file stores as raw bits."""
    if inputs.is_prng_key(template):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))
    return array.view(template.dtype) if array.dtype.kind == "V" else array
