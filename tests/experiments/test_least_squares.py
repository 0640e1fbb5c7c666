"""The least-squares benchmarks run, and their problems have the stated solutions."""

import jax
import numpy as np

from experiments import equations
from tests.experiments.tables import assert_in_range


def test_minima_benchmark_matches_scipy(run_command):
    [[row]] = run_command("benchmarks.minima")
    assert (row["minimum"], row["converged"]) == ("equal", "True")


def test_curve_fit_benchmark_reaches_scipys_minima(run_command):
    [table] = run_command("benchmarks.curve_fits", "--solvers", "batch_tonga", "SciPy")
    assert [row["fits at the minimum"] for row in table] == ["10", "10"]


def test_digits_benchmark_beats_the_zero_function(run_command):
    [table] = run_command("benchmarks.digits", "--equations", "heat")
    assert_in_range(table, "relative error", high=0.5)


def test_helmholtz_solution_solves_the_homogeneous_equation():
    task = equations.TASKS["Helmholtz"]()
    apply_operator = jax.jit(jax.vmap(lambda x: task.operator(task.solution, x)))
    np.testing.assert_allclose(apply_operator(np.asarray(task.validation[0])[:50]), 0, atol=1e-5)
