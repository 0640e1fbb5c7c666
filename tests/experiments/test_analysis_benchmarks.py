"""The benchmarks of `tl.ingest` and of the operations on a finished embedding."""

import re

from tests.experiments.tables import assert_in_range


def test_ingest_benchmark_scores_labels_and_novelty(run_command):
    # scanpy's own method takes a minute to compile.
    [table] = run_command("benchmarks.ingest", "--methods", "tsne_init, extend=False")
    for column in ("label accuracy", "purity, known classes", "novelty AUC"):
        assert_in_range(table, column, 0.8, 1.001)


def test_analysis_benchmark_reports_time_and_memory(run_command):
    arguments = ["benchmarks.analysis", "--operations", "neighbor_preservation_samples"]
    for flags, pattern in (([], r"\d+\.\d+ s"), (["--memory"], r"[1-9]\d* MB")):
        [[row]] = run_command(*arguments, *flags)
        assert re.fullmatch(pattern, row["neighbor_preservation_samples"])
