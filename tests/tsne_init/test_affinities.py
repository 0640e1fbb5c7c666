"""The affinity matrix P, against scikit-learn's and SciPy's."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist, pdist, squareform
from scipy.stats import entropy
from sklearn.manifold._t_sne import _joint_probabilities, _joint_probabilities_nn
from sklearn.neighbors import kneighbors_graph

from tests.support import compute_relative_error, make_blobs, sample_normal
from tsne_init import Affinities, affinities
from tsne_init._affinity import on_devices, pruning
from tsne_init._affinity.perplexity import calibrate_rows
from tsne_init._search.dispatch import find_self_neighbors
from tsne_init._search.space import MetricSpace

X = make_blobs(300, 12)[0]
FAST_METRICS = ["euclidean", "cosine", "correlation", "manhattan"]


def to_array(p):
    return p.to_scipy().toarray() if isinstance(p, Affinities) else p


def assert_close(actual, expected, tolerance=1e-3):
    assert compute_relative_error(to_array(actual), to_array(expected)) < tolerance


@pytest.mark.parametrize("metric", [*FAST_METRICS, "chebyshev"])
def test_dense_and_sparse_p_match_scikit_learn(metric):
    distances = cdist(X, X, metric.replace("manhattan", "cityblock"))
    distances /= np.median(np.sort(distances)[:, 20])
    expected = squareform(_joint_probabilities(distances**2, 20, 0))
    assert_close(affinities(X, 20, metric=metric, method="exact"), expected)
    assert_close(affinities(distances, 20, metric="precomputed", method="exact"), expected)
    graph = kneighbors_graph(distances, 60, mode="distance", metric="precomputed")
    expected = _joint_probabilities_nn(graph.power(2), 20, 0).toarray()
    for x, name in ((X, metric), (distances, "precomputed"), (graph, "precomputed")):
        assert_close(affinities(x, 20, metric=name), expected, 2e-3)


@pytest.mark.parametrize("metric", FAST_METRICS)
def test_wide_sparse_input_matches_dense_input(metric):
    x = sparse.random_array((150, 30_000), density=0.01, rng=0)
    expected = affinities(x.toarray(), 10, metric=metric)
    assert_close(affinities(sparse.coo_matrix(x), 10, metric=metric), expected, 0.02)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize("metric", ["jaccard", "dice", "canberra", "hamming"])
def test_scipy_metrics_accept_sparse_input_of_any_width(metric):
    narrow = sparse.random_array((60, 100), density=0.3, rng=0, format="csr")
    wide = sparse.hstack([narrow, sparse.csr_array((60, 80_000))])
    dense = narrow.toarray() > 0 if metric in ("jaccard", "dice") else narrow.toarray()
    expected = affinities(cdist(dense, dense, metric), 10, metric="precomputed", method="exact")
    for x in (narrow, wide):
        assert_close(affinities(x, 10, metric=metric, method="exact"), expected)


@pytest.mark.parametrize("metric", ["mahalanobis", "seuclidean"])
def test_metric_parameters_are_estimated_from_all_samples(metric):
    x = X * np.geomspace(1, 1e9, 12)
    expected = affinities(squareform(pdist(X, metric)), metric="precomputed")
    assert_close(affinities(x, metric=metric), expected, 1e-4)
    assert_close(affinities(np.column_stack([x, np.full(300, 0.1)]), metric=metric), expected, 1e-4)


def test_mahalanobis_ignores_a_collinear_column():
    x = np.column_stack([X, X[:, 0] - X[:, 1]])
    assert_close(affinities(x, metric="mahalanobis"), affinities(X, metric="mahalanobis"))


def test_callable_metric_may_round_below_zero():
    actual = affinities(X[:50], 5, metric=lambda a, b: np.linalg.norm(a - b) - 2e-16)
    assert_close(actual, affinities(X[:50], 5))


@given(st.floats(3, 55), st.floats(-15, 15), st.sampled_from([0, 1e4]), st.integers(0, 99))
def test_each_row_reaches_the_perplexity(perplexity, log_scale, offset, seed):
    values = offset + np.random.default_rng(seed).gamma(2, size=(20, 60))
    probabilities = calibrate_rows((10**log_scale * values).astype("f4"), [perplexity])
    np.testing.assert_allclose(np.exp(entropy(probabilities, axis=1)), perplexity, rtol=1e-3)


def test_several_perplexities_are_averaged():
    low, high, both = (to_array(affinities(X, value, method="exact")) for value in (5, 50, [5, 50]))
    assert_close(both, (low + high) / 2, 1e-5)


@pytest.mark.parametrize("method", ["exact", "auto"])
def test_methods_agree_with_the_dense_matrix(method):
    p, v = affinities(X, method=method), sample_normal(300, 3)
    assert_close(jax.jit(Affinities.matvec)(p, v), to_array(p) @ v, 1e-5)
    assert_close(p.degrees(), to_array(p).sum(0), 1e-5)
    asymmetric = 7 * np.triu(to_array(p)) + np.eye(300)
    for matrix in (asymmetric, sparse.csc_matrix(asymmetric)):
        assert_close(Affinities.from_matrix(matrix), p, 1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_p_built_on_a_device_matches_the_host(metric):
    def build_on_device(x, metric):
        result = find_self_neighbors(MetricSpace.from_data(x, metric, None), 60, "devices")
        return on_devices.compute_sparse_joint(result.neighbors, len(x), (5.0, 20.0))

    x = make_blobs(700, 12)[0]
    p, graph = build_on_device(x, metric), kneighbors_graph(x, 60, mode="distance", metric=metric)
    assert_close(p, affinities(graph, [5, 20], metric="precomputed"))
    assert (np.diff(p.rows) >= 0).all()
    with_duplicates = build_on_device(x.round(-1), "euclidean")
    assert to_array(with_duplicates).sum() == pytest.approx(1)


def test_pruning_keeps_the_edges_of_rows_with_a_small_sum():
    scales = sparse.diags_array(np.where(np.arange(300) % 5, 1, 0.01))
    p = Affinities.from_matrix(scales @ affinities(X).to_scipy() @ scales)
    pruned = pruning.prune_edges(p, 0.92)
    assert (pruned.sum(1) > 0.69 * to_array(p).sum(1)).all()
    assert pruned.nnz < 0.7 * p.to_scipy().nnz
    assert (pruned != pruned.T).nnz == 0
