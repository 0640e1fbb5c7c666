"""Least-squares tasks with known solutions: four PDEs on the unit square, and a regression."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments import models, poisson
from experiments.training import Batch, Task

type Field = Callable[[jax.Array], jax.Array]  # of a point (2,); the second coordinate may be time
type Operator = Callable[[Field, jax.Array], jax.Array]
type UpdateInputs = Literal["gradient", "jacobian", "residual_fn", "line_search"]

VISCOSITY = 0.05
HELMHOLTZ_WAVENUMBER = 3.5 * np.pi  # no eigenfrequency of the square, so the solution is unique
INTERIOR_TO_BOUNDARY_RATIO = 4  # interior points in a batch for each boundary point


@dataclasses.dataclass(frozen=True, eq=False)
class LeastSquaresTask(Task):
    """Fits u so that `operator(u) = operator(solution)` inside, and `u = solution` on the boundary.

    Attributes:
      operator: The differential operator, or None for plain regression.
      side_count: The boundary is the first so many of: left, right, initial time, final time.
      update_inputs: What the optimizer's update receives: the gradient of the mean loss; the
        residuals and their Jacobian; the gradient and the residual functions; or the arguments of
        a line search, on one fixed batch.
    """

    solution: Field = poisson.evaluate_solution
    operator: Operator | None = None
    side_count: int = 4
    update_inputs: UpdateInputs = "gradient"

    def bind_field(self, params: optax.Params) -> Field:
        return lambda x: self.model.apply(params, 2 * x - 1).sum()

    def get_residual_groups(self, batch: Batch) -> list[tuple[Callable, jax.Array]]:
        """Returns `(residual_fn(params, point), points)` for the interior and the boundary."""

        def compute_residual(
            operator: Operator, weight: float, params: Any, x: jax.Array
        ) -> jax.Array:
            return weight * (operator(self.bind_field(params), x) - operator(self.solution, x))

        interior, boundary = batch[0], batch[1][: len(batch[1]) // INTERIOR_TO_BOUNDARY_RATIO]
        if self.operator is None:
            return [(functools.partial(compute_residual, _apply_identity, 1), interior)]
        return [
            (functools.partial(compute_residual, self.operator, 1), interior),
            (
                functools.partial(compute_residual, _apply_identity, poisson.BOUNDARY_WEIGHT),
                boundary,
            ),
        ]

    def compute_residuals(self, params: optax.Params, batch: Batch) -> jax.Array:
        groups = self.get_residual_groups(batch)
        return jnp.concatenate([jax.vmap(fn, (None, 0))(params, x) for fn, x in groups])

    def compute_loss(self, params: optax.Params, batch: Batch) -> jax.Array:
        return jnp.square(self.compute_residuals(params, batch)).mean()

    def compute_update_inputs(
        self, params: optax.Params, batch: Batch
    ) -> tuple[Any, dict[str, Any]]:
        if self.update_inputs == "jacobian":
            pairs = (
                jax.vmap(jax.value_and_grad(fn), (None, 0))(params, x)
                for fn, x in self.get_residual_groups(batch)
            )
            residuals, jacobians = zip(*pairs, strict=True)
            return jacobians, {"residuals": residuals}
        loss_fn = functools.partial(self.compute_loss, batch=batch)
        value, grad = jax.value_and_grad(loss_fn)(params)
        if self.update_inputs == "gradient":
            return grad, {}
        if self.update_inputs == "residual_fn":
            functions, points = zip(*self.get_residual_groups(batch), strict=True)
            return grad, {"residual_fn": functions, "batch": points}
        return grad, {"value": value, "grad": grad, "value_fn": loss_fn}

    def sample_batch_indices(self, step_count: int, seed: int) -> np.ndarray:
        if self.update_inputs == "line_search":
            return super().sample_batch_indices(1, seed).repeat(step_count, 0)
        return super().sample_batch_indices(step_count, seed)

    def compute_validation_loss(self, params: optax.Params) -> float:
        """Returns the relative L2 error of the solution."""
        return float(self._relative_error_fn(params))

    @functools.cached_property
    def _relative_error_fn(self) -> Callable[[optax.Params], jax.Array]:
        x = jnp.asarray(self.validation[0], float)  # float64 if that is enabled
        expected = jax.vmap(self.solution)(x)

        def compute_relative_error(params: optax.Params) -> jax.Array:
            actual = jax.vmap(self.bind_field(params))(x)
            return jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected)

        return jax.jit(compute_relative_error)


def _apply_identity(u: Field, x: jax.Array) -> jax.Array:
    return u(x)


def _differentiate(u: Field, axis: int) -> Field:
    return lambda x: jax.jvp(u, (x,), (jnp.eye(2, dtype=x.dtype)[axis],))[1]


def _differentiate_twice(u: Field, axis: int) -> Field:
    return _differentiate(_differentiate(u, axis), axis)


def _apply_laplacian(u: Field, x: jax.Array) -> jax.Array:
    return _differentiate_twice(u, 0)(x) + _differentiate_twice(u, 1)(x)


def _apply_heat_operator(u: Field, x: jax.Array) -> jax.Array:
    return _differentiate(u, 1)(x) - VISCOSITY * _differentiate_twice(u, 0)(x)


def _apply_burgers_operator(u: Field, x: jax.Array) -> jax.Array:
    return _apply_heat_operator(u, x) + u(x) * _differentiate(u, 0)(x)


def _apply_helmholtz_operator(u: Field, x: jax.Array) -> jax.Array:
    return _apply_laplacian(u, x) / HELMHOLTZ_WAVENUMBER**2 + u(x)


def _evaluate_helmholtz_solution(x: jax.Array) -> jax.Array:
    """Two plane waves, which solve the homogeneous equation."""
    phases = HELMHOLTZ_WAVENUMBER * np.array([[0.6, 0.8], [0.96, -0.28]]) @ x
    return jnp.sin(phases).sum()


def _evaluate_heat_solution(x: jax.Array) -> jax.Array:
    wavenumbers = np.pi * np.array([1.0, 3.0])
    return (jnp.exp(-VISCOSITY * wavenumbers**2 * x[1]) * jnp.sin(wavenumbers * x[0])).sum()


def _evaluate_burgers_solution(x: jax.Array) -> jax.Array:
    return 0.4 - jnp.tanh((x[0] - 0.3 - 0.4 * x[1]) / (2 * VISCOSITY))


def _evaluate_regression_target(x: jax.Array) -> jax.Array:
    return jnp.sin(9 * x[0] * x[1]) + jnp.exp(-40 * jnp.square(x - 0.4).sum())


def _create_task(
    solution: Field, operator: Operator | None, side_count: int, n_samples: int = 100_000
) -> LeastSquaresTask:
    rng = np.random.default_rng(0)
    interior, boundary, held_out = rng.random((3, n_samples, 2), np.float32)
    sides = rng.integers(side_count, size=n_samples)
    boundary[np.arange(n_samples), sides // 2] = sides % 2
    train, validation = jax.device_put(((interior, boundary), (held_out[:5000], boundary[:0])))
    model = models.MLP((48, 48, 48, 1))
    return LeastSquaresTask(
        model, train, validation, 256, solution=solution, operator=operator, side_count=side_count
    )


TASKS = {
    "Poisson": functools.partial(_create_task, poisson.evaluate_solution, _apply_laplacian, 4),
    "heat": functools.partial(_create_task, _evaluate_heat_solution, _apply_heat_operator, 3),
    "Burgers": functools.partial(
        _create_task, _evaluate_burgers_solution, _apply_burgers_operator, 3
    ),
    "Helmholtz": functools.partial(
        _create_task, _evaluate_helmholtz_solution, _apply_helmholtz_operator, 4
    ),
    "regression": functools.partial(_create_task, _evaluate_regression_target, None, 1, 4096),
}
