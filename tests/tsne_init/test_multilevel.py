"""The multilevel initialization's embedding of groups, and the data that it must not cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import tsne_init
from experiments.quality.measures import count_components
from tests.support import compute_relative_error, make_blobs, sample_normal
from tsne_init._affinity.dimension import estimate_dimension
from tsne_init._forces.kernel import Kernel
from tsne_init._multilevel.embedding import GroupProblem, compute_group_gradient, compute_group_kl

pytestmark = pytest.mark.optimized


@jax.jit
@jax.value_and_grad
def compute_weighted_kl(y, p, weights, width, power):
    w = (1 + jnp.square(y[:, None] - y).sum(-1) / width) ** -power * weights * weights.T
    return (jax.scipy.special.xlogy(p, p) - p * jnp.log(w / (w.sum() - jnp.trace(w)))).sum()


@given(st.floats(0.3, 3), st.floats(0.3, 3), st.integers(0, 99))
def test_group_gradient_matches_autodiff_for_any_kernel(width, power, seed):
    p = abs(sample_normal(30, 30, seed=seed)) * (1 - np.eye(30))
    p, sizes = (p + p.T) / (2 * p.sum()), np.random.default_rng(seed).integers(1, 20, (30, 1))
    problem = GroupProblem(p, sizes / sizes.sum(), Kernel(width, power))
    y = 2 * sample_normal(30, 2, seed=seed + 1)
    kl, gradient = compute_weighted_kl(y, p, problem.weights, width, power)
    assert compute_group_kl(problem, y) == pytest.approx(float(kl), rel=1e-4)
    assert compute_relative_error(compute_group_gradient(problem, y, 1.0), gradient) < 1e-4


def test_tsne_passes_its_kernel_to_the_initialization():
    x = make_blobs(1300)[0]
    result = tsne_init.tsne(x, alpha=0.5, max_iter=0)
    arguments = jax.random.key(0), x, result.affinities, 2
    np.testing.assert_array_equal(result, tsne_init.init.multilevel(*arguments, alpha=0.5))
    assert compute_relative_error(result.embedding, tsne_init.init.multilevel(*arguments)) > 0.01


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_intrinsic_dimension_of_a_uniform_cube(dimension):
    x = np.random.default_rng(0).random((2000, dimension)) @ sample_normal(10, 10)[:dimension]
    assert estimate_dimension(tsne_init.affinities(x)) == pytest.approx(dimension + 0.3, abs=0.5)


@pytest.mark.parametrize("shape", ["helix", "noisy line"])
def test_curve_is_one_component(shape):
    t = np.linspace(0, 1, 4200)
    if shape == "helix":
        x = np.column_stack([np.cos(5 * t), np.sin(5 * t), 4 * t]) + 3e-3 * sample_normal(4200, 3)
    else:
        x = np.outer(t, 300 * np.eye(15)[0]) + sample_normal(4200, 15)
    assert count_components(tsne_init.tsne(x).embedding) == 1


def test_star_graph_has_a_finite_embedding():
    star = sparse.csr_array((np.ones(1299), (np.zeros(1299, int), np.arange(1, 1300))), (1300,) * 2)
    result = tsne_init.tsne(tsne_init.Affinities.from_matrix(star))
    assert np.isfinite(result.embedding).all()
    assert result.kl_divergence < 1.1 * np.log(1300 / 2)  # the KL of coinciding points
