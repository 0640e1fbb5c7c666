"""The quality suite's measures, and a sample of its families."""

import numpy as np
import pytest
from PIL import Image

from experiments.quality import measures
from experiments.quality.__main__ import embed_by_default, embed_by_long_run
from experiments.quality.families import FAMILIES, generate_dataset
from tests.experiments.tables import assert_in_range

pytestmark = pytest.mark.optimized


def test_components_are_counted_without_stray_points():
    line = np.column_stack([np.linspace(0, 100, 1000), np.zeros(1000)])
    assert measures.count_components(np.vstack([line, [[0, 50]]])) == 1
    assert measures.count_components(line + 5 * (line // 40)) == 3


def test_each_measure_can_violate_the_floor():
    baseline = measures.Scores(1.0, 0.5, 0.5, 0.5, [1, 2])
    assert measures.find_violations(measures.Scores(1.009, 0.496, 0.496, 0, [1, 3]), baseline) == []
    worse = measures.Scores(1.011, 0.494, 0.494, 0.5, [2, 2])
    assert measures.find_violations(worse, baseline) == ["KL", "at 10", "at 40", "split"]


@pytest.mark.parametrize("family", FAMILIES)
def test_families_are_seeded(family):
    first, repeated, other = (generate_dataset(family, 200, seed).x for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert first.shape == other.shape
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("family", ["trajectory", "cycle", "rare_clusters", "warm_start"])
def test_default_keeps_classes_connected_at_the_kl_of_a_long_run(family):
    dataset = generate_dataset(family, 3100, 7)
    p = measures.compute_exact_affinities(dataset.x)
    scores, baseline = (
        measures.score_embedding(dataset, p, embed(dataset))
        for embed in (embed_by_default, embed_by_long_run)
    )
    assert max(scores.component_counts) == 1
    assert scores.kl < 1.03 * baseline.kl
    assert scores.preservation_10 > baseline.preservation_10 - 0.015


def test_command_writes_a_table_and_a_contact_sheet(run_command, tmp_path):
    arguments = ["--families", "cycle", "hubs", "--baselines", "long-run"]
    [table] = run_command("quality.__main__", *arguments)
    assert_in_range(table, "KL ratio", 0.9, 1.15)
    Image.open(tmp_path / "quick/quality-300.png").verify()


def test_sequence_benchmark_reports_movement_and_quality(run_command):
    [table] = run_command("benchmarks.sequence", "--methods", "embed_sequence", "separate")
    assert_in_range(table, "preservation at 10", 0.3, 1)
    assert_in_range(table, "movement: mean, max", 0, 3)
