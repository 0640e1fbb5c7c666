"""The stopping criterion of a default run."""

import pytest

import tsne_init
from tests.support import assert_reproducible, make_blobs
from tsne_init import TSNEResult, descend, init

pytestmark = pytest.mark.optimized

X = make_blobs(300)[0]
P = tsne_init.affinities(X)
Y0 = init.pca(None, X, P, 2)


def test_default_run_ends_near_the_kl_of_a_long_run():
    result, long_run = descend(P, Y0), descend(P, Y0, max_iter=1500)
    assert (result.converged, long_run.converged, long_run.n_iter) == (True, True, 1500)
    assert result.n_iter < 600
    assert result.kl_divergence < 1.03 * long_run.kl_divergence


def test_run_that_is_cut_short_has_not_converged(tmp_path, monkeypatch):
    descend(P, Y0, max_iter=170).save(tmp_path / "run")
    assert TSNEResult.load(tmp_path / "run").converged is False
    assert not descend(P, Y0, callback=lambda result: True).converged
    assert not descend(P, Y0, learning_rate=0.1, max_iter=300).converged
    monkeypatch.setattr("tsne_init._descent.convergence.MAX_ITER", 100)
    limited = descend(P, Y0)
    assert not limited.converged
    assert descend(P, limited).kl_divergence < 0.9 * limited.kl_divergence


def test_final_iteration_does_not_depend_on_checks_or_interruptions(tmp_path):
    expected = descend(P, Y0)
    descend(P, Y0, max_iter=expected.n_iter - 7).save(tmp_path / "run")
    resumed = descend(P, TSNEResult.load(tmp_path / "run"))
    for result in (resumed, descend(P, Y0, check_every=33, record_every=7), descend(P, expected)):
        assert_reproducible(result.embedding, expected.embedding)
        assert_reproducible(result.n_iter, expected.n_iter)


def test_long_exaggeration_is_followed_by_convergence():
    result = descend(P, Y0, exaggeration_iter=600)
    assert result.n_iter > 640
    assert result.kl_divergence < 1.05 * descend(P, Y0).kl_divergence


def test_minimize_kl_stops_where_descend_does():
    y, expected = tsne_init.minimize_kl(P, Y0), descend(P, Y0)
    assert tsne_init.kl_divergence(P, y) == pytest.approx(expected.kl_divergence, rel=0.03)
    assert y.std() == pytest.approx(expected.embedding.std(), rel=0.15)
