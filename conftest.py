"""Settings for the tests and the doctests."""

import gc
import os
from unittest import mock

import hypothesis
import jax
import matplotlib
import pytest
import scipy.stats  # noqa: F401  (before the variable below, which would change SciPy)

# Beside anndata's array-api-compat, the checks of Colab's scikit-learn import only with this set.
with mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"):
    import sklearn.utils.estimator_checks  # noqa: F401

gc.set_threshold(100_000)  # at the default threshold, traversing JAX's caches takes 5% of the time
matplotlib.use("agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def set_optimization_level(request):
    """Most tests spend their time compiling, which is three times as fast without optimizations."""
    is_optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
