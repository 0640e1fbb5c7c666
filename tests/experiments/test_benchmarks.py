"""The benchmarks run, and report finite numbers in the range of each metric."""

import numpy as np

from experiments import poisson
from experiments.benchmarks.optimizer_configs import BASELINES, TONGA_CONFIGS
from tests.experiments.tables import assert_in_range


def test_optimizer_benchmark_reports_every_optimizer(run_command):
    tuned, untuned = run_command("benchmarks.optimizers", "--tasks", "classifier")
    assert [row["optimizer"] for row in tuned] == [*BASELINES, *TONGA_CONFIGS]
    assert_in_range(tuned[: len(BASELINES)], "loss, seed 0")
    assert_in_range(tuned, "step, ms")
    assert any(row["steps (speedup)"].endswith("(1.00×)") for row in tuned)
    assert_in_range(untuned, "tied_tonga at 3e-3")


def test_poisson_targets_match_the_analytic_laplacian():
    task = poisson.create_task(n_samples=40)
    points, targets = map(np.asarray, task.train)
    x, y = np.pi * points[:, :2].T
    laplacian = -(np.pi**2) * (2 * np.sin(x) * np.sin(y) + 2.5 * np.sin(2 * x) * np.cos(y))
    np.testing.assert_allclose(targets[:, 0], laplacian, atol=1e-4)
    assert np.isin(points[:, 2:], [0, 1]).any(1).all()
    assert 0 < task.compute_validation_loss(task.init_params(0)) < np.inf


def test_least_squares_benchmark_beats_the_zero_function(run_command):
    [table] = run_command("benchmarks.residuals", "--tasks", "heat", "--optimizers", "batch_tonga")
    assert_in_range(table, "relative error", high=1)


def test_step_benchmark_times_every_column(run_command):
    for table in run_command("benchmarks.steps"):
        _, *columns = table[0]
        assert len(columns) >= 2
        for column in columns:
            assert_in_range(table, column)


def test_tsne_benchmark_scores_each_package(run_command):
    [table] = run_command("benchmarks.tsne", "--packages", "tsne_init", "scikit-learn")
    assert [row["package"] for row in table] == ["tsne_init", "scikit-learn"]
    assert_in_range(table, "first call, s")
    assert_in_range(table, "preservation at 40", 0.5, 1)
    assert_in_range(table, "KL", high=1)
