"""The damped linear system of one step, in scaled variables. This is the paper's equation 12.

A step Δ of the parameters is represented by v = D Δ / ρ, where the diagonal D is the metric and ρ
is the size of the residuals r. With A = J D⁻¹ and y = r / ρ, all numbers are then of order 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tonga_optax import _xla
from tonga_optax._leaf.linalg import safe_divide
from tonga_optax._least_squares.cholesky import Cholesky, factorize_matrix
from tonga_optax._least_squares.jacobian import Jacobian, is_overdetermined

# The Gram matrix's diagonal is shifted by this many times its rounding error, and by the second
# factor if the factorization fails. Below 2, iterative refinement can diverge.
CHOLESKY_JITTER_FACTOR = 4
FALLBACK_JITTER_FACTOR = 400
REFINEMENT_PASS_COUNT = 11
MAX_UNREFINED_JITTER = 1e-3  # as a fraction of a squared pivot
MAX_NEGLIGIBLE_DAMPING = 0.1  # likewise


class Factorization(NamedTuple):
    """The Cholesky factor of the Gram matrix plus `damping` and jitter."""

    factor: Cholesky
    damping: jax.Array
    needs_refinement: jax.Array  # whether the jitter matters in some direction
    is_undamped: jax.Array  # whether `damping` matters in no direction


class _Iterate(NamedTuple):
    step: jax.Array  # (columns,)
    solution: jax.Array  # of the system in the Gram matrix


class ScaledSystem:
    """A and y. A column whose `metric` is 0 is excluded, and its parameter does not move."""

    def __init__(
        self, jacobian: Jacobian, residuals: jax.Array, metric: jax.Array, unit: jax.Array
    ) -> None:
        self.jacobian, self.metric = jacobian, metric
        self.unit = jnp.where(unit == 0, 1, unit)  # ρ
        self.residuals = residuals / self.unit
        self._scales = jnp.where(metric == 0, 0, safe_divide(1, metric))
        self.gram = jacobian.compute_gram(self._scales)

    def scale_step(self, step: jax.Array) -> jax.Array:
        return _xla.prevent_reassociation(step * self.metric) / self.unit

    def unscale_step(self, step: jax.Array) -> jax.Array:
        return _xla.prevent_reassociation(step * self.unit) * self._scales

    def multiply(self, step: jax.Array) -> jax.Array:
        return self.jacobian.multiply(self._scales * step)

    def multiply_transposed(self, vector: jax.Array) -> jax.Array:
        return self._scales * self.jacobian.multiply_transposed(vector)

    def normalize_damping(self, damping: jax.Array) -> jax.Array:
        """Returns `damping` over the mean eigenvalue of the Gram matrix."""
        return safe_divide(damping, self.gram.diagonal().mean())

    def factorize(self, damping: jax.Array) -> Factorization:
        diagonal, eps = self.gram.diagonal(), jnp.finfo(self.gram.dtype).eps
        rounding = eps * len(diagonal) ** 0.5 * jnp.where(diagonal == 0, 1, diagonal + eps**2)

        def refactorize(arguments: Any) -> Any:
            # Returning the jitter changed keeps XLA from hoisting the factorization out.
            _, matrix, jitter = arguments
            return factorize_matrix(matrix + jnp.diag(jitter)), matrix, 2 * jitter

        matrix = self.gram + jnp.diag(damping + CHOLESKY_JITTER_FACTOR * rounding)
        factor = factorize_matrix(matrix)
        fallback = factor, matrix, FALLBACK_JITTER_FACTOR * rounding
        factor, _, _ = _xla.apply_if(refactorize, ~(factor.pivots >= rounding).all(), fallback)
        pivots = jnp.where(diagonal == 0, jnp.inf, factor.pivots)
        needs_refinement = (CHOLESKY_JITTER_FACTOR * rounding > MAX_UNREFINED_JITTER * pivots).any()
        is_undamped = damping <= MAX_NEGLIGIBLE_DAMPING * pivots.min()
        return Factorization(factor, damping, needs_refinement, is_undamped)

    def solve(
        self,
        factorization: Factorization,
        target: jax.Array,
        prior: jax.Array | None,
        pass_count: Any = REFINEMENT_PASS_COUNT,
    ) -> jax.Array:
        """Returns the v that minimizes ‖A v − `target`‖² + λ ‖v − `prior`‖². None is zero.

        Rounding hides the Gram matrix's small eigenvalues, hence the jitter. Iterative refinement
        on A itself, whose condition number is the square root, recovers most of them. With
        Nesterov's extrapolation, k passes do as much for those as k² / 2 plain ones.
        """
        is_tall, damping = is_overdetermined(self.jacobian), factorization.damping

        def apply_pass(last: _Iterate, error: jax.Array) -> _Iterate:
            rhs = self.multiply_transposed(error) if is_tall else error
            change = factorization.factor.solve(rhs - damping * last.solution)
            move = change if is_tall else _apply_normalized(self.multiply_transposed, change)
            return _Iterate(last.step + move, last.solution + change)

        def refine(index: jax.Array, carry: tuple[_Iterate, _Iterate]) -> tuple[_Iterate, _Iterate]:
            previous, extrapolated = carry
            current = apply_pass(extrapolated, target - self.multiply(extrapolated.step))
            # The first changes are large, and extrapolating them would amplify their rounding.
            return current, jax.tree.map(
                lambda new, old: jnp.where(index < 2, new, 2 * new - old), current, previous
            )

        initial = _Iterate(jnp.zeros_like(self.metric), jnp.zeros_like(self.gram[0]))
        if prior is None:
            first = apply_pass(initial, target)
            return lax.fori_loop(1, pass_count, refine, (first, first))[0].step
        initial = initial._replace(step=prior)
        return lax.fori_loop(0, pass_count, refine, (initial, initial))[0].step


def _apply_normalized(linear_function: Any, vector: jax.Array) -> jax.Array:
    """Applies the function to a vector of norm 1, so that no intermediate value overflows."""
    norm = lax.stop_gradient(abs(vector).sum())
    return linear_function(_xla.prevent_reassociation(safe_divide(vector, norm))) * norm
