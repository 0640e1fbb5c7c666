"""The accelerator benchmark, on whichever device the tests run on."""

import math
import os
import time

import jax
import numpy as np
import pytest

from experiments.benchmarks import accelerator
from experiments.benchmarks.accelerator import checks, updates
from tests.experiments.tables import assert_in_range


def test_quick_run_passes_its_checks_and_times_every_section(run_command):
    check_table, tsne, stages, optimizers = run_command(
        "benchmarks.accelerator", "--sections", "checks", "tsne", "optimizers"
    )
    assert {row["status"] for row in check_table} == {"passed"}
    assert [row["stage"] for row in stages] == ["affinities", "initialization", "descent"]
    for column in ("first call, s", "later calls, s"):
        assert_in_range(tsne + stages, column)
    assert_in_range(tsne, "preservation at 10", 0.5, 1)
    assert_in_range(optimizers, "update, ms")


@pytest.mark.parametrize("value", [1.02, np.nan])
def test_mismatch_with_the_cpu_fails_the_command(run_command, monkeypatch, value):
    results = iter({"a": checks.Result(np.array([v]), 0.01, "device")} for v in (value, 1.0))
    monkeypatch.setattr(checks, "compute_results", lambda quick: next(results))
    with pytest.raises(SystemExit, match="1"):
        run_command("benchmarks.accelerator", "--sections", "checks")


def test_job_is_terminated_at_the_deadline():
    executor = accelerator.Executor(0.2, in_process=False)
    job = accelerator.Job("table", {"name": "sleep"}, lambda: executor.call(time.sleep, 600))
    assert accelerator.run_job(job) == [{"name": "sleep", "status": "timeout"}]


def test_crashed_job_is_reported_as_failed():
    executor = accelerator.Executor(60, in_process=False)
    [row] = accelerator.run_job(accelerator.Job("table", {}, lambda: executor.call(os._exit, 1)))
    assert row["status"].startswith("failed")


def test_parameter_count_is_that_of_gpt2_small():
    assert sum(jax.tree.leaves(updates.create_gpt2_tree(math.prod))) == 124_439_808
