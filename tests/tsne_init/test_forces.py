"""The loss and its gradient against autodiff of a dense formula."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export
from scipy import signal, sparse

import tsne_init
from tests.support import (
    compute_relative_error,
    make_blobs,
    sample_normal,
    skip_unless_deterministic,
)
from tsne_init._affinity import pruning
from tsne_init._affinity.affinities import chunk_matrix
from tsne_init._descent import plan
from tsne_init._forces import attraction, fourier, grid, splines
from tsne_init._forces.kernel import Kernel

X = make_blobs(1100)[0]  # more than one tile, and not a multiple of its size
P = {method: tsne_init.affinities(X, method=method) for method in ("exact", "auto")}


@jax.jit
@jax.value_and_grad
def compute_dense_kl(y, p, width, power):
    w = (1 + jnp.square(y[:, None] - y).sum(-1) / width) ** -power
    q = w / (w.sum() - len(y))
    return (jax.scipy.special.xlogy(p, p) - p * jnp.log(q)).sum()


def compute_expected(p, y, dof=1.0, alpha=None):
    kernel = (alpha, alpha) if alpha else (dof, (dof + 1) / 2)
    with jax.enable_x64(True):
        matrix = p.to_scipy().toarray().astype(float)
        return jax.tree.map(np.asarray, compute_dense_kl(y.astype(float), matrix, *kernel))


@functools.partial(jax.jit, static_argnums=1)
def compute_grid_repulsion(y, dof):
    size = plan.choose_grid_sizes(len(X), len(y), "fft", is_dense=False)[len(y) == 1]
    return grid.compute_repulsion(
        y, grid.BoundingBox.from_points(y, len(X)), size, Kernel.from_options(dof, None)
    )


def compute_engine_gradient(p, y, **options):
    """Takes one SGD step, at a learning rate so high that the difference is precise."""
    result = tsne_init.descend(p, y, optimizer=SGD, max_iter=1, exaggeration_iter=0, **options)
    return (y - result.embedding) / 1e4


SGD = optax.sgd(1e4)


@pytest.mark.parametrize(
    ("method", "d", "dof"),
    [("exact", 2, 1.0), ("exact", 3, 2.0), ("auto", 1, 0.5), ("auto", 3, 1.0), ("auto", 6, 1.0)],
)
def test_exact_gradient_matches_autodiff(method, d, dof):
    p, y = P[method], 5 * sample_normal(len(X), d) + 100
    value, gradient = compute_expected(p, y, dof)
    actual = jax.value_and_grad(lambda y: tsne_init.kl_divergence(p, y, dof=dof))(y)
    assert float(actual[0]) == pytest.approx(value, rel=1e-5)
    assert compute_relative_error(actual[1], gradient) < 1e-4
    assert (
        compute_relative_error(compute_engine_gradient(p, y, dof=dof, method="exact"), gradient)
        < 1e-4
    )


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-4), ("fft", 0.02)])
def test_alpha_selects_the_kernel_of_kobak_et_al(method, tolerance):
    p, y = P["auto"], 5 * sample_normal(len(X), 2)
    value, gradient = compute_expected(p, y, alpha=0.5)
    kl = tsne_init.kl_divergence(p, y, alpha=0.5, method=method)
    assert float(kl) == pytest.approx(value, rel=1e-3)
    assert (
        compute_relative_error(compute_engine_gradient(p, y, alpha=0.5, method=method), gradient)
        < tolerance
    )


@pytest.mark.parametrize(("d", "dof"), [(1, 1.0), (2, 1.0), (2, 0.5), (3, 1.0)])
def test_grid_repulsion_is_within_two_percent(d, dof):
    for scale, shift in (1e-5, 0), (1e-5, 1000), (0.1, 0), (1.0, 0), (3.0 if d < 3 else 0.5, 0):
        y = (scale * make_blobs(len(X), d)[0] + shift).astype(np.float32)
        offsets = y[:, None].astype(float) - y
        u = 1 / (1 + np.square(offsets).sum(-1) / dof)
        w = u ** ((dof + 1) / 2)
        force, z = compute_grid_repulsion(y.T, dof)
        assert compute_relative_error(force.T, np.einsum("ij,ijd->id", w * u, offsets)) < 0.02
        assert float(z) == pytest.approx(w.sum() - len(y), rel=1e-3)


@pytest.mark.parametrize(("d", "size"), [(1, 1024), (2, 39), (2, 165), (3, 20)])
def test_convolution_matches_scipy_at_every_spacing(d, size):
    @jax.jit
    def convolve(nodes, spacing):
        return fourier.convolve(nodes, lambda r: 1 / (1 + spacing**2 * r), np.ones_like)

    field = np.random.default_rng(0).random((2 * size - 4,) * d) ** 20
    halves = np.arange(size - 4, 2 * size - 4), np.arange(size - 1, -1, -1)
    orthants = [np.ix_(*sides) for sides in itertools.product(halves, repeat=d)]
    nodes = np.stack([field[orthant] for orthant in orthants]).astype(np.float32)
    nodes *= (np.indices(nodes.shape)[1:] > 1).all(0)  # the orthants overlap by these nodes
    squared = np.square(np.indices((4 * size - 9,) * d) - (2 * size - 5)).sum(0)
    for spacing in np.geomspace(1e-3, 0.6, 6):
        expected = signal.fftconvolve(field, 1 / (1 + spacing**2 * squared), "same")
        expected = np.stack([expected[orthant] for orthant in orthants])
        assert compute_relative_error(convolve(nodes, spacing), expected) < 2e-4


def test_grid_repulsion_is_deterministic_on_a_busy_cpu():
    skip_unless_deterministic()
    y = (20 * sample_normal(2, len(X))).astype(np.float32)
    with ThreadPoolExecutor(4) as threads:
        forces = threads.map(
            lambda _: np.asarray(compute_grid_repulsion(y, 1.0)[0]).tobytes(), range(200)
        )
        assert len(set(forces)) == 1


@pytest.mark.parametrize("method", ["fft", "exact"])
def test_far_outliers_do_not_coarsen_the_grid(method):
    y = make_blobs(len(X), 2)[0].astype(np.float32)
    y[:3] = 1e5 * sample_normal(3, 2)
    value, gradient = compute_expected(P["auto"], y)
    actual = jax.value_and_grad(lambda y: tsne_init.kl_divergence(P["auto"], y, method=method))(y)
    assert float(actual[0]) == pytest.approx(value, rel=1e-3)
    assert compute_relative_error(actual[1], gradient) < 0.01
    assert (
        compute_relative_error(compute_engine_gradient(P["auto"], y, method=method), gradient)
        < 0.01
    )


@pytest.mark.parametrize("d", [2, 3])
def test_accelerator_attraction_matches_the_cpu(d):
    p, y = P["auto"], jnp.asarray(sample_normal(d, len(X)))
    unpacked, packed = (
        f(p, y, Kernel())
        for f in (attraction._compute_unpacked_attraction, attraction.compute_packed_attraction)
    )
    assert compute_relative_error(unpacked, packed) < 1e-5


@pytest.mark.parametrize("d", [1, 2, 3])
def test_accelerator_splines_match_the_cpu(d, monkeypatch):
    def scatter_and_interpolate(position):
        return splines.interpolate_grid(
            splines.scatter_to_grid(position, jnp.ones(50), 12), position
        )

    expected = jax.jit(scatter_and_interpolate)(position := 2 * sample_normal(d, 50))
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    actual = jax.jit(lambda y: scatter_and_interpolate(y))(position)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def test_pruning_keeps_the_heaviest_edges():
    matrix = P["auto"].to_scipy().toarray()
    matrix[-3:], matrix[:, -3:] = 0, 0
    p = tsne_init.Affinities.from_matrix(sparse.csr_array(matrix))
    pruned, dense = pruning.prune_edges(p, mass=0.9), p.to_scipy().toarray()
    kept, order = pruned.toarray(), pruning.compute_locality_permutation(pruned)
    np.testing.assert_array_equal(kept, np.where(dense >= kept[kept > 0].min(), dense, 0))
    np.testing.assert_array_equal(
        chunk_matrix(pruned, order).to_scipy().toarray(), kept[order][:, order]
    )
    assert kept.sum() == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize(("p", "method"), [("exact", "exact"), ("auto", "auto"), ("auto", "fft")])
def test_lowers_for_accelerators_without_host_calls_or_branches(p, method):
    def call_pure_functions(p, y):
        loss = jax.grad(lambda y: tsne_init.kl_divergence(p, y, method=method))
        return tsne_init.minimize_kl(p, y, method=method), loss(y), p.matvec(y)

    exported = export.export(jax.jit(call_pure_functions), platforms=["cuda", "tpu"])(
        P[p], sample_normal(len(X), 2)
    )
    assert "callback" not in exported.mlir_module()
    descent = jax.jit(functools.partial(tsne_init.minimize_kl, method=method))
    module = export.export(descent, platforms=["cuda"])(
        P[p], sample_normal(len(X), 2)
    ).mlir_module()
    assert "update_window_dims = [1" not in module
    jaxpr = str(jax.make_jaxpr(descent)(P[p], sample_normal(len(X), 2)))
    assert jaxpr.count(" cond[") == jaxpr.count("branches_platforms=(")  # resolved by lowering
