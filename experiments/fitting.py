"""Runs `batch_tonga` on one fixed batch, for the least-squares benchmarks."""

from collections.abc import Callable
from typing import Any

import jax
import optax

import tonga_optax


def fit_params(
    residual_fn: Callable[[Any, Any], Any], params: Any, batch: Any, max_steps: int
) -> tuple[Any, tonga_optax.BatchTongaState]:
    """Takes steps at the default settings until the state reports convergence."""
    optimizer = tonga_optax.batch_tonga()

    def compute_loss(params: Any) -> jax.Array:
        return (jax.vmap(residual_fn, (None, 0))(params, batch) ** 2).sum()

    def take_step(carry: Any) -> Any:
        params, state = carry
        updates, state = optimizer.update(
            jax.grad(compute_loss)(params), state, params, residual_fn=residual_fn, batch=batch
        )
        return optax.apply_updates(params, updates), state

    def is_running(carry: Any) -> jax.Array:
        state = carry[1][0]
        return ~state.converged & (state.count < max_steps)

    params, state = jax.lax.while_loop(is_running, take_step, (params, optimizer.init(params)))
    return params, state[0]
