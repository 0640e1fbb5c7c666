"""A physics-informed neural network for the Poisson equation on the unit square."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments import models
from experiments.training import Task, split_validation

BOUNDARY_WEIGHT = 10.0


def evaluate_solution(x: jax.Array) -> jax.Array:
    return jnp.sin(jnp.pi * x).prod() + 0.5 * jnp.sin(2 * jnp.pi * x[0]) * jnp.cos(jnp.pi * x[1])


def apply_operators(u: Callable[[jax.Array], jax.Array], points: jax.Array) -> jax.Array:
    """Returns the Laplacian of `u` and its weighted boundary value, as (n_samples, 2).

    Each row of `points` (n_samples, 4) is an interior point followed by a boundary point.
    """
    laplacians = jax.vmap(lambda x: jnp.trace(jax.jacfwd(jax.jacfwd(u))(x)))(points[:, :2])
    return jnp.stack([laplacians, BOUNDARY_WEIGHT * jax.vmap(u)(points[:, 2:])], 1)


class PhysicsInformedNetwork:
    network = models.MLP((48, 48, 48, 1))

    def init(self, key: jax.Array, points: jax.Array) -> Any:
        return self.network.init(key, points[:, :2])

    def apply(self, params: Any, points: jax.Array) -> jax.Array:
        def evaluate_network(x: jax.Array) -> jax.Array:
            return jnp.sum(self.network.apply(params, 2 * x - 1))  # type: ignore[arg-type]

        return apply_operators(evaluate_network, points)


def create_task(data_dir: Path | None = None, n_samples: int = 100_000) -> Task:
    rng = np.random.default_rng(0)
    points = rng.random((n_samples, 4), np.float32)
    points[np.arange(n_samples), rng.integers(2, 4, n_samples)] = rng.integers(2, size=n_samples)
    targets = np.asarray(jax.jit(apply_operators, static_argnums=0)(evaluate_solution, points))
    splits = split_validation(points, targets, n_samples // 20)
    return Task(PhysicsInformedNetwork(), *splits, 256, optax.squared_error)
