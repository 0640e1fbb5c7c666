"""The host and device neighbor searches, against brute force."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from tests.support import make_blobs, sample_normal
from tsne_init import init
from tsne_init._search import index, symmetric
from tsne_init._search.dispatch import find_self_neighbors
from tsne_init._search.inverted_file import InvertedFileIndex
from tsne_init._search.neighbors import select_smallest
from tsne_init._search.space import MetricSpace

K, QUERY_STRIDE = 30, 20
SAMPLE_COUNTS = {"exact": 600, "cells": 5000, "devices": 600}


def run_search(x, method, metric="euclidean"):
    return find_self_neighbors(MetricSpace.from_data(x, metric, None), K, method)


def measure_recall(indices, x, metric="euclidean"):
    indices, distances = np.asarray(indices), cdist(x[::QUERY_STRIDE], x, metric)
    assert not (indices == np.arange(len(x))[:, None]).any()
    radii = np.sort(distances)[:, K, None]
    return (np.take_along_axis(distances, indices[::QUERY_STRIDE], 1) <= radii).mean()


@pytest.mark.parametrize("method", SAMPLE_COUNTS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "cityblock"])
def test_search_returns_neighbors_distances_and_recall(method, metric):
    x = make_blobs(SAMPLE_COUNTS[method], 16)[0]
    result = run_search(x, method, metric)
    indices, squared_distances, _ = jax.device_get(result.neighbors)
    recall = measure_recall(indices, x, metric)
    assert result.method == method
    assert recall > (0.97 if method == "cells" else 0.999)
    assert result.recall == pytest.approx(recall, abs=0.01)
    expected = np.take_along_axis(cdist(x[:50], x, metric), indices[:50], 1) ** 2
    ratios = squared_distances[:50] / expected  # each row has its own unit
    np.testing.assert_allclose(ratios / ratios[:, :1], 1, rtol=0.01)


@pytest.mark.parametrize("method", SAMPLE_COUNTS)
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 100), (1, 1e4)])
def test_search_resolves_a_distant_cluster(method, scale, offset):
    x = sample_normal(SAMPLE_COUNTS[method], 16, dtype=float)
    x[::3] = scale * x[::3] + offset
    assert measure_recall(run_search(x, method).neighbors.indices, x) > (
        0.96 if method == "cells" else 0.99
    )


def test_inverted_file_probes_a_small_fraction_of_clustered_data():
    space = MetricSpace.from_data(make_blobs(5000, 16)[0], "euclidean", None)
    assert index.NeighborIndex(space, K, approximate=True).candidate_count < 0.3 * 5000


def test_candidate_count_grows_for_unstructured_data(monkeypatch):
    monkeypatch.setattr(index, "INITIAL_CANDIDATE_FACTOR", 12)
    x = sample_normal(6000, 40)
    assert measure_recall(run_search(x, "cells").neighbors.indices, x) > 0.96


def test_prefilter_keeps_a_cluster_that_is_orthogonal_to_the_projection():
    rng, x = np.random.default_rng(0), np.zeros((5000, 400))
    x[:, :120] = np.sin(make_blobs(5000, 16)[0] @ rng.normal(size=(16, 120)) / 16)
    x[:400, :120] = x[0, :120] + 1e-6 * rng.normal(size=(400, 120))
    x[:400, 120:] = 1e-3 * rng.normal(size=(400, 280))
    searcher = index.NeighborIndex(MetricSpace.from_data(x, "euclidean", None), K, approximate=True)
    indices = searcher.find_self_neighbors().indices
    assert searcher._prefilter_and_recall[0] is not None
    assert 0.97 < measure_recall(indices, x) == pytest.approx(searcher.recall, abs=0.015)
    assert measure_recall(indices[:400], x[:400]) > 0.99


def test_cell_members_are_candidates_even_among_duplicates():
    inverted_file = InvertedFileIndex(np.zeros((3000, 2), np.float32))
    for cell, members in enumerate(inverted_file.members):
        assert np.isin(members, inverted_file.get_candidates(cell, 100)).all()


def test_sparse_search_is_exact_with_billions_of_empty_columns():
    rows, columns = np.arange(20_000) // 10, np.random.default_rng(0).zipf(1.3, 20_000) % 300
    values = abs(sample_normal(20_000))
    compact = sparse.csr_array((values, (rows, columns))).toarray()
    wide = sparse.csr_array((values, (rows, columns * 2**24)))
    indices = run_search(wide, "exact", "cosine").neighbors.indices[::QUERY_STRIDE]
    distances = cdist(compact[::QUERY_STRIDE], compact, "cosine")
    assert (
        np.take_along_axis(distances, indices, 1) <= np.sort(distances)[:, K, None] + 1e-6
    ).all()
    assert np.isfinite(init.pca(jax.random.key(0), wide, None, 2)).all()


@hypothesis.given(
    seed=st.integers(0, 100),
    width=st.integers(5, 2000),
    level_count=st.sampled_from([1, 3, 100, 10**6]),
)
def test_selection_matches_a_sort_in_any_batch(seed, width, level_count):
    block = np.random.default_rng(seed).integers(level_count, size=(7, width)).astype(np.float32)
    block[0, 3:] = np.inf
    columns, values = select_smallest(block, 5)
    np.testing.assert_array_equal(np.sort(values), np.sort(block)[:, :5])
    np.testing.assert_array_equal(values, np.take_along_axis(block, columns, 1))
    np.testing.assert_array_equal(select_smallest(block[3:4], 5)[0], columns[3:4])
    assert (np.diff(columns) > 0).all()


def test_tie_at_the_last_rank_favors_no_columns():
    block = np.random.default_rng(0).integers(50, size=(2000, 500)).astype(np.float32)
    counts = np.bincount(select_smallest(block, 15)[0].ravel() // 100)
    np.testing.assert_allclose(counts, 6000, rtol=0.05)


@pytest.mark.parametrize("kind", ["clusters", "duplicates", "ties", "distant", "constant"])
def test_symmetric_search_is_exact(kind, monkeypatch):
    monkeypatch.setattr(symmetric, "MIN_ENTRIES", 0)
    x = make_blobs(1001, 16)[0].astype(float)
    match kind:
        case "duplicates":
            x[::2] = x[0]
        case "ties":
            x = np.sign(x)
        case "distant":
            x[::3] = 1e-3 * x[::3] + 100
        case "constant":
            x[:] = 1
    indices, squared_distances, _ = run_search(x, "exact").neighbors
    distances = cdist(x, x)
    np.fill_diagonal(distances, np.inf)
    actual = np.take_along_axis(distances, indices, 1)
    np.testing.assert_allclose(np.sort(actual), np.sort(distances)[:, :K], rtol=1e-3)
    assert np.diff(np.sort(indices)).all()
    if kind == "clusters":
        np.testing.assert_allclose(*(d / d.max() for d in (squared_distances, actual**2)), 1e-3)
        assert symmetric.search_pairs(x.astype(np.float32), K)[2].mean() > 0.97
