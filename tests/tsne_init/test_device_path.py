"""The neighbor search and the symmetrization for accelerators, run on the default device."""

import functools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from jax import export
from scipy.spatial.distance import cdist

import tsne_init
from tests.support import assert_reproducible, make_blobs, sample_normal
from tsne_init._affinity import joint
from tsne_init._affinity.on_devices import compute_sparse_joint, match_edges
from tsne_init._descent import plan
from tsne_init._search import device_distances, device_index, device_queries, on_devices
from tsne_init._search.index import NeighborIndex
from tsne_init._search.neighbors import Neighbors
from tsne_init._search.space import MetricSpace
from tsne_init._util import devices

N_SAMPLES, N_FEATURES, K = 2001, 12, 10


@pytest.fixture
def use_small_index(monkeypatch):
    """Scales the inverted file down, so that `N_SAMPLES` takes several batches and rounds."""
    monkeypatch.setattr(on_devices, "MAX_EXACT_POINTS", 1000)
    monkeypatch.setattr(device_index, "ROUND_SIZE", 100)
    monkeypatch.setattr(device_index, "QUERY_BLOCK_SIZE", 8)
    monkeypatch.setattr(device_index, "SHORTLIST_SIZE", 40)
    monkeypatch.setattr(device_index, "BLOCK_ENTRIES", 2**17)


def search_and_score(x, metric="euclidean"):
    """Returns the search result, and the true recall of each sample."""
    result = on_devices.find_self_neighbors(MetricSpace.from_data(x, metric, None), K, None)
    indices, squared_distances, _ = jax.device_get(result.neighbors)
    with_self = np.sort(np.column_stack([indices, np.arange(len(x))]))
    assert np.diff(with_self).all()  # no duplicate neighbor, and not the sample itself
    distances = cdist(x, x, metric)
    actual = np.take_along_axis(distances, indices, 1)
    np.testing.assert_allclose(
        *(d / (d.max(1, keepdims=True) + 1e-30) for d in (squared_distances, actual**2)), atol=0.05
    )
    return result, (actual <= np.sort(distances)[:, K, None] * (1 + 1e-5)).mean(1)


@pytest.mark.usefixtures("use_small_index")
class TestApproximateSearch:
    @pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
    def test_reaches_and_reports_the_target_recall(self, metric):
        x = sample_normal(N_SAMPLES, 5) @ sample_normal(5, N_FEATURES, seed=1)
        result, recalls = search_and_score(x, metric)
        assert 0.97 <= recalls.mean() < 1
        assert result.recall == pytest.approx(recalls.mean(), abs=0.01)

    def test_falls_back_to_the_exact_search_for_unstructured_data(self, monkeypatch):
        monkeypatch.setattr(device_index, "MAX_CANDIDATE_FRACTION", 0.2)
        result, recalls = search_and_score(sample_normal(N_SAMPLES, N_FEATURES))
        assert result.recall == 1
        assert recalls.mean() > 0.9999

    @pytest.mark.parametrize("is_sampled", [True, False])
    def test_resolves_a_tight_cluster_away_from_its_centroid(self, is_sampled):
        x = make_blobs(N_SAMPLES, N_FEATURES)[0]
        sample = np.random.default_rng(0).choice(N_SAMPLES, 512, replace=False)
        rows = np.flatnonzero(np.isin(np.arange(N_SAMPLES), sample) == is_sampled)[: 2 * K]
        x[rows] = x[rows[0]] + 1e-4 * sample_normal(len(rows), N_FEATURES)
        assert search_and_score(x)[1][rows].mean() > 0.97

    def test_handles_duplicates_and_an_outlier(self):
        x = make_blobs(N_SAMPLES, N_FEATURES)[0]
        x[:700], x[-1] = x[0], 1e4
        recalls = search_and_score(x)[1]
        assert recalls[:700].min() == 1
        assert recalls.mean() >= 0.97


@pytest.mark.parametrize("width", [7, 100, 1013])
def test_select_smallest_matches_a_sort_with_ties(width):
    block = sample_normal(9, width).round(1)
    values, columns = jax.jit(device_distances.select_smallest, static_argnums=1)(block, 7)
    np.testing.assert_array_equal(np.sort(values), np.sort(block)[:, :7])
    np.testing.assert_array_equal(np.take_along_axis(block, np.asarray(columns), 1), values)
    assert np.diff(np.sort(columns)).all()


@pytest.mark.parametrize("max_block_size", [0, 4, 11, 50])
def test_row_blocks_cover_every_row(max_block_size):
    x = sample_normal(11, 3)
    actual = devices.map_row_blocks(lambda block: 2 * block, jax.numpy.asarray(x), max_block_size)
    np.testing.assert_array_equal(actual, 2 * x)


@hypothesis.given(seed=st.integers(0, 100), hub_bias=st.sampled_from([0, 0.5, 100]))
def test_symmetrization_matches_the_host_on_any_graph(seed, hub_bias):
    rng, n_samples, k = np.random.default_rng(seed), 50, 6
    scores = rng.random((n_samples, n_samples)) + np.linspace(0, hub_bias, n_samples)
    np.fill_diagonal(scores, np.inf)
    squared_distances = rng.random((n_samples, k), np.float32)
    neighbors = Neighbors(scores.argsort(1)[:, :k].astype(np.int32), squared_distances, None)
    p = compute_sparse_joint(jax.device_put(neighbors), n_samples, (2.0,), padded_size=128)
    expected = joint.compute_sparse_joint(neighbors, (2.0,))
    np.testing.assert_allclose(p.to_scipy().toarray(), expected.toarray(), atol=1e-6)
    assert p.to_scipy().nnz <= expected.nnz  # each entry is stored once
    assert len(p.rows) == 128
    assert (np.diff(p.rows) >= 0).all()


@pytest.mark.parametrize("use_differences", [False, True])
def test_search_and_matching_lower_without_full_row_or_two_key_sorts(use_differences):
    def build_edges(x, rows):
        neighbors, _ = on_devices.search_rows(x, rows, 5, "euclidean", None, use_differences)
        return match_edges(neighbors.indices, neighbors.squared_distances, len(x), (2.0,), None)[0]

    arguments = sample_normal(990, 4), np.arange(990, dtype=np.int32)
    module = export.export(jax.jit(build_edges), platforms=["cuda", "tpu"])(
        *arguments
    ).mlir_module()
    assert 0 < max(map(int, re.findall(r"top_?k.*?tensor<(?:\d+x)+?(\d+)xf32>", module))) < 100
    jaxpr = str(jax.make_jaxpr(build_edges)(*arguments))
    assert set(re.findall(r"top_k\[[^]]*is_stable=(\w+)", jaxpr)) == {"False"}
    assert set(re.findall(r"num_keys=(\d)", jaxpr)) == {"1"}


def test_first_call_compiles_few_programs_once_each(monkeypatch):
    names = []

    def append_name(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.monitoring.register_event_duration_secs_listener(append_name)
    try:
        tsne_init.tsne(make_blobs(371)[0], perplexity=11, max_iter=20)
    finally:
        jax.monitoring.unregister_event_duration_listener(append_name)
    assert names.count("jit(match_edges)") == names.count("jit(advance_on_grid)") == 1
    assert len(set(names)) == len(names) <= 6, names  # 5 with a grid


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_placer_on_a_device_matches_the_host(metric, monkeypatch):
    x, y = make_blobs(560)[0], sample_normal(500, 2)
    x[::7] = x[0] + 1e-3 * x[::7] if metric == "euclidean" else x[::7]  # products cancel here
    expected = tsne_init.Placer(x[:500], y, metric=metric).place(x[490:])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(plan, "AUXILIARY_DEVICE_MIN_SAMPLES", 0)
    monkeypatch.setattr(device_queries, "MAX_BLOCK_SIZE", 32)
    monkeypatch.setattr(NeighborIndex, "__init__", None)
    placer = tsne_init.Placer(x[:500], y, metric=metric)
    actual = placer.place(x[490:])
    np.testing.assert_array_equal(actual.neighbors, expected.neighbors)
    np.testing.assert_allclose(actual.positions, expected.positions, atol=1e-3)
    np.testing.assert_allclose(actual.novelty, expected.novelty, atol=0.005)
    np.testing.assert_array_equal(placer.transform(x[530:533]), actual.positions[40:43])


def test_sample_scores_on_a_device_match_the_exact_ones(monkeypatch):
    x = make_blobs(371)[0]
    score = functools.partial(tsne_init.metrics.neighbor_preservation_samples, x, x[:, :2], 33)
    expected = score(exact=True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(plan, "AUXILIARY_DEVICE_MIN_SAMPLES", 0)
    monkeypatch.setattr(NeighborIndex, "__init__", None)
    np.testing.assert_allclose(score(exact=False), expected, atol=1.01 / 33)


def test_reproducibility_assertion_compares_each_sample_without_determinism(monkeypatch):
    monkeypatch.setattr("tests.support.is_deterministic", lambda: False)
    y = sample_normal(100, 2)
    assert_reproducible(y + 0.1 * sample_normal(100, 2, seed=1), y)
    for actual, expected in ((y[::-1], y), (-y, y), (np.nan * y, y), (1.1, 1.0)):
        with pytest.raises(AssertionError):
            assert_reproducible(actual, expected)
