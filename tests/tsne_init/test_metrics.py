"""The quality metrics against brute force, and `compare_inits`."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr

from tests.support import assert_reproducible, make_blobs, sample_normal
from tsne_init import affinities, compare_inits, tsne
from tsne_init.metrics import (
    distance_correlation,
    neighbor_preservation,
    neighbor_preservation_samples,
    tearing,
)

X, LABELS = make_blobs(300)
Y = X[:, :2] + sample_normal(300, 2)


def compute_expected_scores(x, metric="euclidean", include_self=False):
    diagonal = np.diag(np.full(300, -1 if include_self else np.inf))
    in_x, in_y = cdist(x, x, metric) + diagonal, cdist(Y, Y) + diagonal
    return ((in_x <= np.sort(in_x)[:, 9, None]) & (in_y <= np.sort(in_y)[:, 9, None])).sum(1) / 10


@pytest.mark.parametrize("x", [X, np.round(X / 3)], ids=["distinct", "ties"])
@pytest.mark.parametrize("include_self", [False, True])
def test_neighbor_preservation_matches_brute_force(x, include_self):
    expected = compute_expected_scores(x, include_self=include_self)
    for data in (x, x + 1e6, sparse.csr_array(x)):
        actual = neighbor_preservation(data, Y, 10, include_self=include_self)
        assert actual == pytest.approx(expected.mean())
        for exact in (None, False):
            scores = neighbor_preservation_samples(
                data, Y, 10, include_self=include_self, exact=exact
            )
            np.testing.assert_allclose(scores, expected)


@pytest.mark.parametrize("metric", ["cosine", "correlation", "cityblock", "chebyshev"])
def test_scores_use_the_given_metric(metric):
    expected = compute_expected_scores(X, metric)
    correlation = spearmanr(pdist(X, metric), pdist(Y)).statistic
    for x, name in ((X, metric), (abs(cdist(X, X, metric)), "precomputed")):
        assert neighbor_preservation(x, Y, 10, metric=name) == pytest.approx(expected.mean())
        scores = neighbor_preservation_samples(x, Y, 10, metric=name, exact=False)
        np.testing.assert_allclose(scores, expected)
        assert distance_correlation(x, Y, metric=name) == pytest.approx(correlation)


def test_approximate_scores_are_a_close_upper_bound():
    x = sample_normal(6000, 8)
    exact, approximate = (
        neighbor_preservation_samples(x, x[:, :5], exact=e) for e in (True, False)
    )
    assert (approximate >= exact).all()
    assert 0 < (approximate - exact).mean() < 0.01


def test_distance_correlation_matches_scipy():
    expected = spearmanr(pdist(X), pdist(Y)).statistic
    assert distance_correlation(1e200 * X, Y) == pytest.approx(expected)
    assert distance_correlation(X, Y, sample=150) == pytest.approx(expected, abs=0.05)
    with pytest.raises(ValueError, match="300 rows, but y has 299"):
        distance_correlation(X, Y[1:])


def test_tearing_is_the_sum_of_p_across_a_cut():
    p, y, is_moved = affinities(X), 10 * np.eye(5)[LABELS], np.arange(300) % 10 == 0
    assert tearing(p, y) < 0.01
    cut_weight = p.to_scipy().toarray()[is_moved][:, ~is_moved].sum()
    assert tearing(p, y + 10 * is_moved[:, None]) == pytest.approx(2 * cut_weight, abs=0.01)


def test_compare_inits_matches_single_runs_and_scores_in_its_metric():
    x, options = X * np.exp(sample_normal(300, 1)), {"perplexity": 20, "metric": "cosine"}
    comparison = compare_inits(x, LABELS, inits=["random", "spca"], **options)
    y = comparison.results["spca"].embedding
    assert_reproducible(y, tsne(x, init="spca", **options).embedding)
    expected = neighbor_preservation(X, y, metric="cosine")
    assert comparison.scores["spca"]["neighbor_preservation"] == pytest.approx(expected)
    assert f"{expected:.4f}" in str(comparison).splitlines()[2]
    assert len(comparison.plot().axes) == 2
    assert list(compare_inits(X, inits="random", max_iter=0).results) == ["random"]
    with pytest.raises(ValueError, match="labels"):
        compare_inits(X, LABELS[1:])
