"""The finest levels of the multilevel hierarchy, as they are computed on an accelerator."""

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph
from scipy.stats import spearmanr

import tsne_init
from tests.support import make_blobs, sample_normal
from tsne_init import Affinities
from tsne_init._affinity import dimension, on_devices
from tsne_init._multilevel import hierarchy
from tsne_init._multilevel import on_devices as device_hierarchy

MAX_GROUP_COUNT = 150


@pytest.fixture
def move_to_accelerator(monkeypatch):
    """Returns a function that puts P on the default device, which counts as an accelerator."""

    def move(p):
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(on_devices, "MIN_RESIDENT_SAMPLES", 0)
        monkeypatch.setattr(device_hierarchy, "MAX_GROUP_COUNT", MAX_GROUP_COUNT)
        return jax.device_put(p)

    return move


def test_contraction_sums_p_between_connected_groups(move_to_accelerator):
    x, labels = make_blobs(1500)
    p = tsne_init.affinities(x, 10)
    graph, groups = device_hierarchy.contract_graph(move_to_accelerator(p))
    matrix, membership = p.to_scipy().toarray(), np.eye(graph.shape[0])[groups]
    assert MAX_GROUP_COUNT / 4 < graph.shape[0] <= MAX_GROUP_COUNT
    np.testing.assert_allclose(graph.toarray(), membership.T @ matrix @ membership, rtol=1e-4)
    within_groups = sparse.csr_array(matrix * (groups[:, None] == groups))
    assert csgraph.connected_components(within_groups)[0] == graph.shape[0]
    assert len(set(zip(groups, labels, strict=True))) == graph.shape[0]


def test_too_many_components_are_coarsened_on_the_host(move_to_accelerator):
    pairs = sparse.kron(sparse.eye_array(2 * MAX_GROUP_COUNT), np.ones((2, 2)))
    p = move_to_accelerator(Affinities.from_matrix(pairs))
    assert device_hierarchy.contract_graph(p) is None
    y = tsne_init.init.multilevel(jax.random.key(0), sample_normal(p.n, 3), p, 2)
    assert np.isfinite(y).all()


def test_roots_are_found_for_chains_and_cycles_of_any_length():
    partners = np.array([1, 2, 3, 4, 5, 3, 6, 8, 7], np.int32)
    roots = jax.jit(device_hierarchy._find_roots)(partners)
    np.testing.assert_array_equal(roots, [3, 3, 3, 3, 3, 3, 6, 7, 7])


def test_initialization_keeps_a_line_in_order_without_copying_p(move_to_accelerator, monkeypatch):
    positions = np.random.default_rng(0).random(1500)
    x = np.outer(positions, np.ones(5)) + 1e-3 * sample_normal(1500, 5)
    host_p = jax.device_get(tsne_init.affinities(x))
    expected_dimension, p = dimension.estimate_dimension(host_p), move_to_accelerator(host_p)
    monkeypatch.setattr(Affinities, "entries", None)  # every copy of P to the host calls it
    y = tsne_init.init.multilevel(jax.random.key(0), x, p, 2)
    steps = np.linalg.norm(np.diff(y[np.argsort(positions)], axis=0), axis=1)
    assert steps.max() < 0.5 * y.std()
    assert abs(spearmanr(y[:, 0], positions).statistic) > 0.8
    for actual in (
        dimension.estimate_dimension(p),
        jax.jit(lambda: dimension.estimate_dimension(p))(),
    ):
        assert actual == pytest.approx(expected_dimension, rel=1e-3)


def test_smoothing_and_tearing_match_the_host(move_to_accelerator, monkeypatch):
    x = make_blobs(1100)[0]  # too few samples for the host to prune P
    host_p, y = jax.device_get(tsne_init.affinities(x, 10)), x[:, :2] + 100
    functions = hierarchy.smooth_samples, tsne_init.metrics.tearing
    expected_values, p = [f(host_p, y) for f in functions], move_to_accelerator(host_p)
    monkeypatch.setattr(hierarchy, "get_pruned_graph", None)
    for function, expected in zip(functions, expected_values, strict=True):
        np.testing.assert_allclose(function(p, y), expected, rtol=1e-3)
