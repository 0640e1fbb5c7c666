"""P from precomputed neighbor tables and sparse distance graphs."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.neighbors import kneighbors_graph

from tests.support import compute_relative_error, make_blobs, sample_normal
from tsne_init import Affinities, affinities, tsne
from tsne_init._search.graphs import select_nearest

X = make_blobs(300, 12)[0]
DISTANCES, INDICES = KDTree(X).query(X, 46)  # each sample lists itself first
PADDING, IS_PADDING = [(0, 0), (0, 2)], np.tile(np.arange(48) >= 46, (300, 1))
EQUIVALENT_TABLES = {
    "with self": (INDICES, DISTANCES),
    "scaled, without self": (INDICES[:, 1:].astype("u4"), 1e30 * DISTANCES[:, 1:]),
    "farthest first": (INDICES[:, :0:-1].tolist(), DISTANCES[:, :0:-1].astype("f4")),
    "padded with -1": (np.pad(INDICES, PADDING, constant_values=-1), np.pad(DISTANCES, PADDING)),
    "padded by SciPy": (
        np.pad(INDICES, PADDING, constant_values=300),
        np.pad(DISTANCES, PADDING, constant_values=np.inf),
    ),
    "masked": (np.pad(INDICES, PADDING), np.ma.array(np.pad(DISTANCES, PADDING), mask=IS_PADDING)),
}


def compute_error(actual, expected, rows=slice(None)):
    return compute_relative_error(*(p.to_scipy().toarray()[rows] for p in (actual, expected)))


@pytest.mark.parametrize("tables", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_neighbor_tables_give_the_same_p_as_the_data(tables):
    assert compute_error(Affinities.from_neighbors(*tables), affinities(X, 15)) < 1e-3
    assert compute_error(Affinities.from_neighbors(*tables, 5), affinities(X, 5)) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((DISTANCES, INDICES), "distances first"),
        ((INDICES + 1, DISTANCES), "from 0 to 299"),
        ((INDICES // 10, DISTANCES), "twice"),
        ((INDICES, -DISTANCES), "non-negative"),
        ((INDICES, DISTANCES, 50), "median of 45"),
        ((INDICES, np.exp(-DISTANCES)), "similarities"),
        ((INDICES[:, 1:20], 1 / DISTANCES[:, 1:20]), "similarities"),
    ],
)
def test_invalid_tables_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        Affinities.from_neighbors(*arguments)


def test_similarity_graph_and_kernel_matrix_raise():
    graph = kneighbors_graph(X, 15, mode="distance").power(-1.0)
    kernel = 5 * np.exp(-np.square(X[:, None] - X).sum(-1) / 100)
    for x in (graph, kernel):
        with pytest.raises(ValueError, match="similarities"):
            affinities(x, 5, metric="precomputed")


@given(st.sampled_from([1, 3, 300]), st.integers(2, 40), st.booleans(), st.integers(0, 99))
def test_true_distances_are_never_taken_for_similarities(n_features, k, has_ties, seed):
    x = np.random.default_rng(seed).lognormal(size=(400, n_features))
    graph = kneighbors_graph(x.round() if has_ties else x, k, mode="distance")
    assert affinities(graph, 1, metric="precomputed").to_scipy().sum() == pytest.approx(1)


@pytest.mark.parametrize("perplexity", [None, 15])
@pytest.mark.parametrize("neighbor_count", [0, 1])
def test_short_row_does_not_change_the_other_rows(perplexity, neighbor_count):
    indices = INDICES.copy()
    indices[0, 1 + neighbor_count :] = -1
    p = Affinities.from_neighbors(indices, DISTANCES, perplexity)
    assert p.source["perplexity"] == 15
    assert p.to_scipy().sum() == pytest.approx(1)
    assert compute_error(p, affinities(X, 15), np.setdiff1d(np.arange(300), INDICES[0])) < 0.005


def test_isolated_sample_gets_a_finite_position():
    indices = np.where(INDICES == 0, -1, INDICES)
    indices[0] = -1
    result = tsne(Affinities.from_neighbors(indices, DISTANCES), max_iter=0)
    assert np.isfinite([*result.embedding.ravel(), result.kl_divergence]).all()


def test_memory_is_proportional_to_the_edges_despite_a_hub():
    x = sample_normal(5000, 3)
    graph = sparse.csr_array(kneighbors_graph(x, 14, mode="distance"))
    hub = sparse.csr_array(np.linalg.norm(x - x[0], axis=1)[None])
    with_hub = sparse.vstack([hub, graph[1:]], format="csr")
    tracemalloc.start()
    p = affinities(with_hub, 14 / 3, metric="precomputed")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200 * with_hub.nnz
    assert (
        abs(p.to_scipy() - affinities(graph, 14 / 3, metric="precomputed").to_scipy()).sum() < 1e-4
    )


@given(st.integers(1, 30), st.integers(0, 99))
def test_select_nearest_matches_a_full_sort(k, seed):
    rng = np.random.default_rng(seed)
    dense = rng.random((80, 80)) * (rng.random((80, 80)) < rng.random((80, 1)) ** 3)
    dense[0] = 1 + rng.random(80)
    indices, distances = select_nearest(sparse.csr_array(dense), k, exclude_self=True)
    dense[(dense == 0) | np.eye(80, dtype=bool)] = np.inf
    np.testing.assert_array_equal(np.sort(distances), np.sort(dense)[:, :k])
    is_present = np.isfinite(distances)
    assert (np.take_along_axis(dense, indices, 1) == distances)[is_present].all()
