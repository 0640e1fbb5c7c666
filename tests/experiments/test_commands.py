"""The experiments run, and report finite numbers in the range of each metric."""

import math

import pytest
from PIL import Image

from experiments import initialization
from tests.experiments.tables import assert_in_range

CHANCE_NLL = math.log(10)


@pytest.mark.parametrize("cell", ["nan", "0.5 ± nan", "inf (1.00×)", "", "failed", "2.0"])
def test_range_assertion_rejects_invalid_cells(cell):
    with pytest.raises(AssertionError):
        assert_in_range([{"loss": "0.5"}, {"loss": cell}], "loss", high=1)


def test_mnist_reports_losses_below_chance(run_command):
    [table] = run_command("mnist")
    assert [row["optimizer"] for row in table] == ["TONGA, λ = 0.1", "SGD", "SGD"]
    assert_in_range(table, "validation NLL by learning rate", high=CHANCE_NLL)


def test_initialization_study_scores_every_configuration(run_command, tmp_path):
    preservation, correlation = run_command("initialization")
    for configuration in initialization.CONFIGURATIONS:
        assert_in_range(preservation, configuration, 40 / 150, 1)  # chance level on iris
        assert_in_range(correlation, configuration, 0, 1.001)
    Image.open(tmp_path / "quick/initialization.png").verify()


def test_blocks_approximate_the_covariance_better_than_the_diagonal(run_command, tmp_path):
    [table] = run_command("paper.blocks")
    assert len({row["learning rate"] for row in table}) > 2
    for row in table:
        assert 0 < float(row["blocks"]) <= float(row["blocks at k = 6"]) < float(row["diagonal"])
    assert_in_range(table, "diagonal", high=1)
    for name in ("figure1.png", "figure2.png"):
        Image.open(tmp_path / "quick" / name).verify()


def test_sensitivity_reports_a_loss_below_chance(run_command):
    [table] = run_command("paper.sensitivity")
    assert_in_range(table, "validation NLL", high=CHANCE_NLL)
    assert_in_range(table, "best learning rate")


@pytest.mark.parametrize(
    ("problem", "methods", "max_error"),
    [("mnist", ["full-matrix TONGA", "SGD, batch 1"], 0.95), ("rectangles", ["SGD, batch 1"], 0.6)],
)
def test_curves_report_each_method(run_command, problem, methods, max_error):
    [table] = run_command("paper.curves", problem, "--methods", *methods)
    assert [row["method"] for row in table] == methods
    assert_in_range(table, "test error", high=max_error)
    assert_in_range(table, "test NLL")


def test_directions_match_section_2_and_are_cached(run_command, monkeypatch):
    [table] = run_command("paper.directions")
    bayesian, frequentist = table[:5], table[5:]
    for rows in (bayesian, frequentist):
        safest = min(rows, key=lambda row: float(row["probability of a loss increase"]))
        assert safest["direction"].startswith("natural")
    best = max(bayesian, key=lambda row: float(row["expected gain of a unit step"]))
    assert best["direction"].startswith("regularized")
    monkeypatch.setattr("experiments.paper.directions.simulate_directions", lambda *_: 1 / 0)
    assert run_command("paper.directions") == [table]
