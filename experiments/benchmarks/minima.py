"""Compares the minima that `batch_tonga` and SciPy reach on standard least-squares problems.

Both run in float64 with exact Jacobians, from each problem's standard initial parameters.
"""

import jax
import numpy as np
import scipy.optimize
from tqdm.auto import tqdm

from experiments import _cli
from experiments.fitting import fit_params
from experiments.reference_problems import Problem, load_problems

MAX_STEPS = 1000
EXTRA_TUNING_PROBLEMS = ["Brown-Dennis"]  # the defaults were chosen on these and every other one
RELATIVE_TOLERANCE = 1e-6  # of the sum of squares
ZERO_TOLERANCE = 1e-20  # for a minimum of zero, as a fraction of the initial sum of squares


def compare_solvers(name: str, problem: Problem, is_tuning_problem: bool) -> list[_cli.TableRow]:
    @jax.jit
    def compute_residuals(params: jax.Array) -> jax.Array:
        return jax.vmap(problem.residual_fn, (None, 0))(params, problem.batch).ravel()

    compute_jacobian = jax.jit(jax.jacfwd(compute_residuals))
    fit = jax.jit(lambda params: fit_params(problem.residual_fn, params, problem.batch, MAX_STEPS))
    rows = []
    for index, initial_params in enumerate(problem.initial_params, 1):
        baseline = scipy.optimize.least_squares(
            lambda params: np.array(compute_residuals(params)),
            initial_params,
            lambda params: np.array(compute_jacobian(params)),
            method="lm",
            x_scale="jac",
            max_nfev=10 * MAX_STEPS,
        )
        params, state = fit(initial_params)
        initial_loss, loss, baseline_loss = (
            np.square(compute_residuals(p)).sum() for p in (initial_params, params, baseline.x)
        )
        tolerance = RELATIVE_TOLERANCE * baseline_loss + ZERO_TOLERANCE * initial_loss
        is_equal = abs(loss - baseline_loss) <= tolerance
        rows.append(
            {
                "problem": f"{name}, {index}",
                "split": "tuning" if is_tuning_problem else "held out",
                "SciPy": f"{baseline_loss:.6g}",
                "batch_tonga": f"{loss:.6g}",
                "minimum": "equal" if is_equal else "lower" if loss < baseline_loss else "higher",
                "SciPy's Jacobians": str(baseline.njev),
                "steps": str(state.count),
                "converged": str(state.converged),
            }
        )
    return rows


def main(argv: list[str] | None = None) -> None:
    args = _cli.create_parser(__doc__).parse_args(argv)
    problems = list(load_problems().items())[: 1 if args.quick else None]
    with jax.enable_x64(True):
        rows = [
            row
            for index, (name, problem) in enumerate(tqdm(problems, disable=None))
            for row in compare_solvers(
                name, problem, index % 2 == 0 or name in EXTRA_TUNING_PROBLEMS
            )
        ]
    _cli.report_table(args, "minima", rows)


if __name__ == "__main__":
    main()
