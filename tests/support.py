"""Helpers that several test files share."""

import os

import jax
import numpy as np
import pytest


@jax.jit(static_argnums=0)
def _scan_updates(optimizer, gradients, state):
    params = jax.tree.map(lambda g: jax.numpy.zeros_like(g[0]), gradients)
    state = optimizer.init(params) if state is None else state
    return jax.lax.scan(lambda s, g: optimizer.update(g, s, params)[::-1], state, gradients)


def run_optimizer(optimizer, gradients, state=None):
    """Returns the updates for gradients stacked on the first axis, and the final state."""
    state, updates = _scan_updates(optimizer, gradients, state)
    return jax.tree.map(np.asarray, updates), state


def sample_normal(*shape, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape) + (
        1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0
    )
    return values.astype(dtype)


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))


def compute_max_step_error(actual, expected):
    return max(map(compute_relative_error, actual, expected))


def is_all_finite(tree):
    return all(np.isfinite(np.asarray(leaf, complex)).all() for leaf in jax.tree.leaves(tree))


def make_blobs(n_samples, n_features=10, n_clusters=5, seed=0):
    """Returns well-separated Gaussian clusters and their labels."""
    labels = np.arange(n_samples) % n_clusters
    centers = 6 * sample_normal(n_clusters, n_features, seed=seed + 1, dtype=float)
    return centers[labels] + sample_normal(n_samples, n_features, seed=seed, dtype=float), labels


def is_deterministic():
    """On a GPU, `XLA_FLAGS=--xla_gpu_deterministic_ops=true` fixes the order of every sum."""
    has_flag = "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "").split()
    return jax.default_backend() == "cpu" or has_flag


def skip_unless_deterministic():
    if not is_deterministic():
        pytest.skip("the order of a sum is not deterministic on a GPU")


def assert_reproducible(actual, expected):
    """Asserts that two t-SNE runs gave the same embedding, KL divergences or iteration count.

    If sums are deterministic, the bits must be equal. Otherwise the descent amplifies rounding
    errors to about 10% of an embedding's norm, sample by sample, and to 1% of its KL divergence.
    Another initialization or sample order changes an embedding by 90% or more.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if is_deterministic():
        np.testing.assert_array_equal(actual, expected)
    elif expected.ndim == 2:
        assert compute_relative_error(actual, expected) < 0.3
    else:  # an iteration count may differ by an interval of the stopping criterion
        np.testing.assert_allclose(actual, expected, 0.15 if expected.dtype.kind == "i" else 0.05)
