"""The built-in initializations."""

import jax
import numpy as np
import pytest
import scipy.linalg
from scipy import sparse
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from sklearn.decomposition import PCA

from tests.support import compute_relative_error, make_blobs, sample_normal
from tsne_init import Affinities, affinities, init, minimize_kl
from tsne_init.init import _spectral
from tsne_init.metrics import neighbor_preservation, tearing

KEY = jax.random.key(0)
SPECTRAL = [init.laplacian, init.normlaplacian]


def compute_error_up_to_sign(actual, expected):
    return compute_relative_error(actual * np.sign((actual * expected).sum(0)), expected)


@pytest.mark.parametrize(
    ("d", "container"), [(10, np.array), (300, np.array), (300, sparse.csr_array)]
)
def test_pca_matches_scikit_learn_with_deterministic_signs(d, container):
    x = make_blobs(200, d)[0] + 3
    scores, y0 = PCA(3, svd_solver="full").fit_transform(x), init.pca(KEY, container(x), None, 3)
    assert compute_error_up_to_sign(y0, 1e-4 * scores / scores[:, 0].std()) < 1e-3
    assert (
        compute_error_up_to_sign(
            init.spca(KEY, container(x), None, 3), 1e-4 * scores / scores.std(0)
        )
        < 1e-3
    )
    assert compute_relative_error(init.pca(KEY, -x[::-1], None, 3)[::-1], y0) < 1e-3


@pytest.mark.parametrize("solver", ["dense", "banded", "lanczos"])
def test_spectral_initializations_are_the_eigenvectors(solver, monkeypatch):
    p = affinities(sample_normal(300 if solver == "dense" else 600, 3) * [3, 2, 1], 8)
    if solver == "lanczos":
        monkeypatch.setattr(_spectral, "_make_banded_inverse", lambda _: None)
    matrix = p.to_scipy().toarray().astype(float)
    vectors = scipy.linalg.eigh(matrix, np.diag(matrix.sum(1)))[1][:, [-2, -3]]
    for init_fn, expected in zip(
        SPECTRAL, (vectors, vectors * np.sqrt(matrix.sum(1))[:, None]), strict=True
    ):
        assert (
            compute_error_up_to_sign(
                init_fn(KEY, None, p, 2), expected / np.linalg.norm(expected, axis=0)
            )
            < 5e-3
        )


def test_unconverged_eigensolver_still_gives_a_smooth_initialization(monkeypatch):
    monkeypatch.setattr(_spectral, "_make_banded_inverse", lambda _: None)
    p = Affinities.from_matrix(sparse.eye_array(3000, k=1))
    y = init.laplacian(KEY, None, p, 2)
    assert np.diff(y, axis=0).std() < 0.05 * y.std()


@pytest.mark.parametrize("init_fn", SPECTRAL)
@pytest.mark.parametrize("component_count", [8, 500])
def test_connected_components_are_separated(init_fn, component_count):
    labels = np.arange(12 * component_count) % component_count
    x = 1e3 * sample_normal(component_count, 4, seed=1)[labels] + sample_normal(len(labels), 4)
    y = init_fn(KEY, x, affinities(x, 3), 2).reshape(12, component_count, 2)
    assert y.std(0).min() > 0
    assert np.linalg.norm(y - y.mean(0), axis=-1).max() < 0.5 * pdist(y.mean(0)).min()


def test_long_line_is_embedded_in_order():
    t = np.random.default_rng(0).permutation(10_000)
    y = init.laplacian(KEY, None, affinities(np.outer(t, [1.0, 2.0])), 2)
    assert abs(spearmanr(t, y[:, 0]).statistic) > 0.99999


def test_random_depends_on_its_key():
    a, b = (init.random(jax.random.key(seed), sample_normal(4000, 1), None, 2) for seed in (0, 1))
    assert a.std() == pytest.approx(1e-4, rel=0.05)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("name", init.STARTS)
def test_initializations_work_under_jit_and_vmap(name):
    init_fn, xs = (
        init.STARTS[name],
        np.stack([sample_normal(200, 4, seed=s) * [4, 3, 2, 1] for s in (0, 1)]),
    )
    p, keys = affinities(xs[0], 10), jax.random.split(KEY)
    ys = jax.jit(jax.vmap(lambda key, x, p: init_fn(key, x, p, 2), (0, 0, None)))(keys, xs, p)
    for key, x, y in zip(keys, xs.astype("f4"), ys, strict=True):
        assert compute_relative_error(y, init_fn(key, x, p, 2)) < 1e-3


@pytest.mark.parametrize("shape", [(200, 10), (20, 50), (200, 1)])
def test_traced_pca_matches_the_host_on_the_device(shape):
    x = (1e15 * (sample_normal(*shape) * np.geomspace(1, 0.01, shape[1]) + 5)).astype("f4")
    x[3] *= 1e4
    traced = jax.jit(lambda x: init.pca(KEY, x, None, 2))
    assert compute_relative_error(traced(x), init.pca(KEY, x, None, 2)) < 2e-3
    assert "callback" not in traced.lower(x).as_text()


def test_custom_initialization_compiles_with_the_descent():
    x = make_blobs(200)[0]
    embed = jax.jit(lambda x, p: minimize_kl(p, init.rescale(x[:, :2])))
    assert neighbor_preservation(x, embed(x, affinities(x))) > 0.95


@pytest.mark.parametrize("class_count", [3, 40, 2000])
@pytest.mark.parametrize("has_features", [True, False])
def test_multilevel_keeps_each_class_together(class_count, has_features):
    x, _ = make_blobs(12_000, 20, class_count)
    p = affinities(x, 1.5 if class_count > 40 else 10)
    y = init.multilevel(KEY, x if has_features else None, p, 2)
    assert y.std() == pytest.approx(3, rel=1e-3)
    assert tearing(p, y) < 0.1
    assert len(np.unique(y, axis=0)) > 0.99 * len(y)
