"""The baseline optimizers are configured as their authors describe."""

import jax
import numpy as np

from experiments import models
from experiments.benchmarks.optimizer_configs import select_hidden_matrices
from experiments.benchmarks.soap import scale_by_soap
from tests.support import compute_max_step_error, run_optimizer, sample_normal


def test_soap_is_adam_in_the_eigenbasis_of_the_first_gradient_until_a_refresh():
    gradients = sample_normal(10, 5, 5)
    left, _, right = np.linalg.svd(gradients[0].astype(float))
    rotated, mean, second_moment, expected = left.T @ gradients @ right.T, 0, 0, []
    for step, gradient in enumerate(rotated, 1):
        mean, second_moment = 0.9 * mean + 0.1 * gradient, 0.95 * second_moment + 0.05 * gradient**2
        expected.append(
            left @ (mean / (1 - 0.9**step) / np.sqrt(second_moment / (1 - 0.95**step))) @ right
        )
    actual, _ = run_optimizer(scale_by_soap(0.9, 0.95, lambda _: 1), gradients)
    assert compute_max_step_error(actual[1:], expected[1:]) < 1e-3


def test_soap_bases_converge_to_eigenvectors_of_the_factors():
    gradients = sample_normal(4, 4, seed=1) @ sample_normal(500, 4, 3) @ sample_normal(3, 3, seed=2)
    _, (_, [state]) = run_optimizer(scale_by_soap(0.9, 0.99, lambda _: 1), gradients)
    for factor, basis in zip(state.factors, state.bases, strict=True):
        eigenvalues = np.diag(np.linalg.eigvalsh(factor)[::-1])
        np.testing.assert_allclose(
            basis.T @ factor @ basis, eigenvalues, atol=0.05 * eigenvalues.max()
        )


def test_muon_applies_to_hidden_matrices_only():
    model = models.Transformer(vocabulary_size=5, width=8, depth=1)
    params = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 3), int))
    layers = select_hidden_matrices(params)(params)["params"]
    assert {name for name, layer in layers.items() if jax.tree.leaves(layer)} == {
        "Dense_0",
        "Dense_1",
        "MultiHeadDotProductAttention_0",
    }
