"""The standard optimizer of t-SNE: momentum with adaptive gains."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tsne_init._util import inputs, tracing
from tsne_init._util.inputs import Array

GAIN_INCREMENT, GAIN_DECAY, MIN_GAIN = 0.2, 0.8, 0.01


class DeltaBarDeltaState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    velocity: optax.Updates
    gains: optax.Updates


def delta_bar_delta(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: optax.ScalarOrSchedule = 0.5,
    final_momentum: float = 0.8,
    switch_iter: int = 250,
    min_gain: float = MIN_GAIN,
) -> optax.GradientTransformation:
    """Momentum with an adaptive gain for each coordinate (Jacobs, 1988), as in standard t-SNE.

    A gain increases by 0.2 where the gradient's sign differs from the previous update's, and is
    multiplied by 0.8 elsewhere. The update is
    `momentum * previous_update - learning_rate * gain * gradient`.

    Args:
      learning_rate: A positive number or a schedule.
      momentum: A number in [0, 1) or a schedule, for the first `switch_iter` steps.
      final_momentum: The momentum of all later steps.
      switch_iter: The step at which the momentum changes.
      min_gain: The lower bound of the gains.

    Returns:
      An Optax transformation.
    """
    if not (callable(learning_rate) or tracing.is_traced(learning_rate)):
        inputs.check_positive("learning_rate", learning_rate)
    for name, value in (("momentum", momentum), ("final_momentum", final_momentum)):
        if isinstance(value, int | float) and not 0 <= value < 1:
            raise ValueError(f"{name} must be in [0, 1), got {value!r}")

    def init(params: optax.Params) -> DeltaBarDeltaState:
        count = jnp.zeros((), jnp.int32)
        return DeltaBarDeltaState(
            count, optax.tree.zeros_like(params), optax.tree.ones_like(params)
        )

    def update(gradients: optax.Updates, state: Any, params: Any = None) -> Any:
        rate, initial = (f(state.count) if callable(f) else f for f in (learning_rate, momentum))
        beta = jnp.where(state.count < switch_iter, initial, final_momentum)
        gains = jax.tree.map(
            functools.partial(update_gains, min_gain=min_gain),
            gradients,
            state.velocity,
            state.gains,
        )
        velocity = jax.tree.map(
            functools.partial(update_velocity, learning_rate=rate, momentum=beta),
            gradients,
            state.velocity,
            gains,
        )
        return velocity, DeltaBarDeltaState(optax.safe_increment(state.count), velocity, gains)

    return optax.GradientTransformation(init, update)


# The functions below take NumPy arrays too, for the multilevel initialization.


def update_gains(
    gradient: Array, velocity: Array, gains: Array, *, min_gain: float = MIN_GAIN
) -> Array:
    xp = tracing.get_namespace(gradient, velocity, gains)
    is_descending = xp.sign(gradient) != xp.sign(velocity)
    return xp.maximum(xp.where(is_descending, gains + GAIN_INCREMENT, gains * GAIN_DECAY), min_gain)


def update_velocity(
    gradient: Array, velocity: Array, gains: Array, *, learning_rate: Array, momentum: Array
) -> Array:
    return (momentum * velocity - learning_rate * gains * gradient).astype(velocity.dtype)


def clip_update_norms(updates: Array, max_norm: Array) -> Array:
    """Clips each column of `updates` (n_components, n_samples) to an L2 norm of `max_norm`."""
    xp = tracing.get_namespace(updates)
    norms = xp.sqrt(sum(xp.square(component) for component in updates))
    return updates * (max_norm / xp.maximum(norms, max_norm))[None]
