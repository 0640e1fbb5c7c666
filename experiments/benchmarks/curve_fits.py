"""Times many small independent curve fits: `batch_tonga` and Optimistix under vmap, and SciPy.

Each fits height × exp(−rate × x) + offset to 32 noisy points, in float64 from one initialization.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from experiments import _cli
from experiments._timing import time_call
from experiments.fitting import fit_params

X = np.linspace(0, 1, 32)
INITIAL_PARAMS = np.array([1.0, 1.0, 0.0])
MAX_STEPS = 100
TOLERANCE = 1e-6  # of a fit's sum of squares, relative to the lowest of any solver


def compute_residuals(params: Any, x: Any, y: Any, xp: Any = jnp) -> Any:
    return params[0] * xp.exp(-params[1] * x) + params[2] - y


def fit_with_batch_tonga(y: jax.Array) -> jax.Array:
    return fit_params(lambda p, e: compute_residuals(p, *e), INITIAL_PARAMS, (X, y), MAX_STEPS)[0]


def fit_with_optimistix(y: jax.Array, *, use_cholesky: bool) -> jax.Array:
    import lineax
    import optimistix

    linear_solver = lineax.Normal(lineax.Cholesky()) if use_cholesky else lineax.QR()
    solver: Any = optimistix.LevenbergMarquardt(1e-5, 1e-5, linear_solver=linear_solver)
    return optimistix.least_squares(
        lambda params, _: compute_residuals(params, X, y),
        solver,
        jnp.asarray(INITIAL_PARAMS),
        max_steps=MAX_STEPS,
        throw=False,
    ).value


def fit_with_scipy(targets: np.ndarray) -> np.ndarray:
    """Calls `leastsq`, the wrapper of MINPACK with the least overhead, with an exact Jacobian."""

    def compute_jacobian(params: np.ndarray, *_: Any) -> np.ndarray:
        decay = np.exp(-params[1] * X)
        return np.array([decay, -params[0] * X * decay, np.ones_like(X)])

    fit = functools.partial(scipy.optimize.leastsq, Dfun=compute_jacobian, col_deriv=True)
    return np.array([fit(compute_residuals, INITIAL_PARAMS, (X, y, np))[0] for y in targets])


VMAPPED_SOLVERS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "batch_tonga": fit_with_batch_tonga,
    "Optimistix": functools.partial(fit_with_optimistix, use_cholesky=False),
    "Optimistix-Cholesky": functools.partial(fit_with_optimistix, use_cholesky=True),
}


def time_solver(name: str, targets: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Returns the compile time, the shortest of 3 run times, and each fit's sum of squares."""
    compile_seconds, fit = 0.0, fit_with_scipy
    if name != "SciPy":
        vmapped = jax.jit(jax.vmap(VMAPPED_SOLVERS[name]))
        compile_seconds, fit = time_call(lambda: vmapped.lower(targets).compile())
    runs = [time_call(lambda: fit(targets)) for _ in range(3)]
    residuals = compute_residuals(np.asarray(runs[0][1]).T[..., None], X, targets, np)
    return compile_seconds, min(seconds for seconds, _ in runs), np.square(residuals).sum(1)


def main(argv: list[str] | None = None) -> None:
    parser, names = _cli.create_parser(__doc__), [*VMAPPED_SOLVERS, "SciPy"]
    parser.add_argument("--solvers", nargs="+", choices=names, default=names)
    args = parser.parse_args(argv)
    rng, fit_count = np.random.default_rng(0), 10 if args.quick else 10_000
    true_params = rng.uniform([1, 1, -1], [10, 8, 1], (fit_count, 3)).T[..., None]
    targets = compute_residuals(true_params, X, 0.05 * rng.normal(size=(fit_count, len(X))), np)
    with jax.enable_x64(True):
        results = {name: time_solver(name, targets) for name in args.solvers}
    lowest = np.nanmin([losses for _, _, losses in results.values()], axis=0)
    rows = [
        {
            "solver": name,
            "compilation, s": f"{compile_seconds:.2g}",
            "fits, s": f"{seconds:.2g}",
            "fits at the minimum": str((losses <= (1 + TOLERANCE) * lowest).sum()),
        }
        for name, (compile_seconds, seconds, losses) in results.items()
    ]
    _cli.report_table(args, "curve_fits", rows)


if __name__ == "__main__":
    main()
