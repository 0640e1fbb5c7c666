"""Every PCA solver, against scikit-learn's full SVD."""

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.decomposition import PCA

from tests.support import compute_relative_error, sample_normal
from tsne_init._decomposition import fit_pca


def compute_scores(x, **options):
    return fit_pca(x, 4, **options).compute_scores(x)


SOLVERS = {
    "dense": compute_scores,
    "sparse": lambda x: compute_scores(sparse.csr_array(x, dtype=float)),
    "approximate": lambda x: compute_scores(x, approximate=True),
    "traced": jax.jit(compute_scores),
}


@pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize("n_features", [20, 200])
def test_scores_match_scikit_learn_and_vanish_beyond_the_rank(solve, n_features):
    factors, loadings = sample_normal(100, 4), sample_normal(4, n_features, seed=1)
    x = factors * np.float32([8, 4, 2, 1]) @ loadings + 0.1 * sample_normal(100, n_features) + 3
    actual, expected = np.asarray(solve(x)), PCA(4, svd_solver="full").fit_transform(x)
    assert compute_relative_error(actual * np.sign((actual * expected).sum(0)), expected) < 1e-3
    deviations = np.asarray(solve(factors[:, :2] @ loadings[:2])).std(0)
    assert deviations[2:].max() < 1e-5 * deviations[0]
    assert not np.asarray(solve(np.zeros_like(x))).any()
