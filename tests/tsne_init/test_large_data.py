"""Complete runs at a size that uses the grid, the approximate search and pruning."""

import functools

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

import tsne_init
from tests.support import sample_normal
from tsne_init import metrics

pytestmark = pytest.mark.optimized

N, CLASS_COUNT = 31_000, 20
LABELS = np.random.default_rng(0).integers(CLASS_COUNT, size=N)
X = 100 * sample_normal(CLASS_COUNT, 4, seed=1)[LABELS] + sample_normal(N, 4)


@functools.cache
def run_default():
    return tsne_init.tsne(X)


def compute_min_connected_fraction(y):
    """Points are connected within 6% of the embedding's radius."""
    fractions = []
    for label in range(CLASS_COUNT):
        members = y[label == LABELS]
        pairs = KDTree(members).query_pairs(0.06 * y.var(0).sum() ** 0.5, output_type="ndarray")
        graph = sparse.coo_array((np.ones(len(pairs)), pairs.T), (len(members),) * 2)
        fractions.append(np.bincount(csgraph.connected_components(graph)[1]).max() / len(members))
    return min(fractions)


def test_default_keeps_classes_connected_and_reports_the_true_kl():
    result = run_default()
    assert result.plan.repulsion == "grid"
    if result.plan.on_cpu:
        assert (result.plan.search, result.plan.kept_mass) == ("cells", 0.92)
    assert result.recall > 0.97
    assert compute_min_connected_fraction(result.embedding) > 0.95
    assert metrics.neighbor_preservation(X, result.embedding, 10, sample=1000) > 0.55
    assert metrics.distance_correlation(X, result.embedding, sample=500) > 0.6
    distances, indices = KDTree(X).query(X, 91)
    exact = tsne_init.Affinities.from_neighbors(indices, distances)
    kl = tsne_init.kl_divergence(exact, result.embedding, method="exact")
    assert result.kl_divergence == pytest.approx(float(kl), rel=0.005)


@pytest.mark.parametrize("name", ["random", "pca", "laplacian"])
def test_no_initialization_splits_a_class(name):
    result = tsne_init.tsne(X, affinities=run_default().affinities, init=name)
    assert compute_min_connected_fraction(result.embedding) > 0.95
    assert result.kl_divergence < 1.02 * run_default().kl_divergence
