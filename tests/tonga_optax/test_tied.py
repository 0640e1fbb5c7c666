"""`scale_by_tied_tonga` against dense matrices, and the inference of layouts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import (
    compute_max_step_error,
    compute_relative_error,
    run_optimizer,
    sample_normal,
)
from tonga_optax import diagnostics, scale_by_tied_tonga, tied_tonga, tonga


def expand_factor(state, relative_damping):
    """Returns the dense covariance that `state` represents, and its whitening matrix."""
    basis, eigenvalues = np.asarray(state.basis, complex), np.asarray(state.shares, float)
    size = basis.shape[1]
    remainder = (1 - eigenvalues.sum()) / (size - len(eigenvalues))
    covariance = basis.T * (
        np.maximum(eigenvalues, remainder) - remainder
    ) @ basis.conj() + remainder * np.eye(size)
    values, vectors = np.linalg.eigh(covariance + relative_damping / size * np.eye(size))
    return covariance, vectors * np.sqrt(values[0] / values) @ vectors.conj().T


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_factors_recover_kronecker_covariance(dtype):
    roots = []
    for size, seed in ((20, 1), (12, 2)):
        directions = np.linalg.qr(sample_normal(size, 3, seed=seed, dtype=dtype))[0]
        roots.append(np.eye(size) + directions * [7, 4, 2] @ directions.conj().T)
    gradients = (roots[0] @ sample_normal(1500, 20, 12, dtype=dtype) @ roots[1].T).astype(dtype)
    optimizer = scale_by_tied_tonga(rank=3, refresh_every=1, decay=0.995, relative_damping=0.01)
    updates, state = run_optimizer(optimizer, gradients)
    (entries, left), (blocks, right) = (
        expand_factor(s, 0.01) for s in (state.entries, state.blocks)
    )
    for estimate, root in zip((entries, blocks), roots, strict=True):
        expected = root @ root.conj().T
        assert compute_relative_error(estimate, expected / np.trace(expected)) < 0.05
    assert compute_relative_error(updates[-1], left @ gradients[-1] @ right.T) < 1e-4


@pytest.mark.parametrize("period", [1, 2, 3, 4, 7])
def test_estimate_without_whitening_matches_dense_moving_average(period):
    gradients = (
        sample_normal(60 * period, 30, 8) * np.r_[20, 10, np.ones(28)].astype(np.float32)[:, None]
    )
    optimizer = scale_by_tied_tonga(
        rank=4, refresh_every=period, decay=0.9 ** (1 / period), relative_damping=1e12
    )
    values, vectors = diagnostics.eigenpairs(run_optimizer(optimizer, gradients)[1])
    accumulated = gradients[
        [step for step in range(len(gradients)) if step % period == 0 or step < 2 * period]
    ]
    dense = np.einsum(
        "t,tiu,tju->ij", 0.9 ** np.arange(len(accumulated))[::-1], accumulated, accumulated
    )
    expected_values, expected_vectors = np.linalg.eigh(dense)
    np.testing.assert_allclose(values[:2], expected_values[:-3:-1], rtol=0.01)
    np.testing.assert_allclose(abs(vectors[:2] @ expected_vectors[:, :-3:-1]), np.eye(2), atol=0.02)


@pytest.mark.parametrize("period", [1, 3])
def test_every_step_matches_dense_subspace_iteration(period):
    """Starts at full rank, since the initial probe vectors are an implementation detail."""
    gradients = sample_normal(30, 9, 7) * np.geomspace(1, 10, 9, dtype=np.float32)[:, None]
    optimizer = scale_by_tied_tonga(rank=3, refresh_every=period, decay=0.8, relative_damping=0.01)
    _, state = run_optimizer(optimizer, gradients[:15], jax.jit(optimizer.init)(gradients[0]))
    factors, expected = [state.entries, state.blocks], []
    for step, gradient in enumerate(gradients[15:].astype(float), 15):
        for axis in (0, 1) if step % period == 0 else ():
            basis, eigenvalues, root_trace = (np.asarray(array, float) for array in factors[axis])
            whitened = (gradient.T if axis else gradient) @ expand_factor(factors[1 - axis], 0.01)[
                1
            ].real
            old_trace = 0.8**period * root_trace**2
            trace = old_trace + np.square(whitened).sum()
            q, r = np.linalg.qr(old_trace * basis.T * eigenvalues + whitened @ whitened.T @ basis.T)
            factors[axis] = type(state.entries)(q.T, abs(r.diagonal()) / trace, np.sqrt(trace))
        left, right = (expand_factor(factor, 0.01)[1] for factor in factors)
        expected.append(left @ gradient @ right.T)
    assert (
        compute_max_step_error(run_optimizer(optimizer, gradients[15:], state)[0], expected) < 1e-3
    )


def test_updates_are_invariant_to_axis_order():
    gradients = sample_normal(12, 6, 5, 7)
    last, _ = run_optimizer(tied_tonga(1.0, rank=3), gradients)
    middle, _ = run_optimizer(tied_tonga(1.0, rank=3, block_axes=1), gradients.swapaxes(2, 3))
    assert compute_max_step_error(middle.swapaxes(2, 3), last) < 1e-3


@pytest.mark.parametrize("optimizer", [tied_tonga, tonga])
def test_stacked_layers_and_equal_leaves_match_a_single_matrix(optimizer):
    gradients = sample_normal(9, 3, 40, 40) * np.float32([1, 2, 0.5])[:, None, None]
    gradients /= abs(gradients).mean(
        (2, 3), keepdims=True
    )  # the running norm is shared by a whole leaf
    tree = {
        "attention": gradients.reshape(9, 3, 40, 5, 8),
        "separate": list(gradients.swapaxes(0, 1)),
    }
    updates, _ = run_optimizer(optimizer(1.0, rank=3), tree)
    expected, _ = run_optimizer(optimizer(1.0, rank=3), gradients[:, 1])
    assert compute_max_step_error(updates["separate"][1], expected) < 1e-3
    assert (
        compute_max_step_error(updates["attention"][:, 1].reshape(expected.shape), expected) < 1e-3
    )


@pytest.mark.parametrize(
    ("path", "shape", "stack", "factors", "max_copies"),
    [
        ("Dense/kernel", (1024, 512), (), [(1024,), (512,)], 1.3),
        ("Conv/kernel", (3, 3, 256, 256), (), [(3, 3, 256), (256,)], 1.3),
        ("", (256, 256, 3, 3), (), [(256, 3, 3), (256,)], 1.3),
        ("weight", (256, 256, 1, 1), (), [(256, 1, 1), (256,)], 1.6),
        ("weight", (64, 128, 5), (), [(128, 5), (64,)], 2.2),
        ("weight", (6, 64, 32, 3, 3), (6,), [(32, 3, 3), (64,)], 2.3),
        ("weight", (6, 512, 512), (6,), [(512,), (512,)], 1.3),
        ("w", (7, 64, 4), (), [(7, 64), (4,)], 5),
        ("conv1_d/w", (5, 128, 64), (), [(5, 128), (64,)], 2.2),
        ("kernel", (6, 3, 3, 32, 64), (6,), [(3, 3, 32), (64,)], 2.3),
        ("kernel", (4, 128, 512), (4,), [(128,), (512,)], 1.7),
        ("lora_a", (12, 768, 8), (12,), [(768,), (8,)], 2.3),
        ("lora_b", (12, 8, 768), (12,), [(8,), (768,)], 2.3),
        ("query/kernel", (512, 8, 64), (), [(512,), (8, 64)], 1.3),
        ("query/kernel", (8, 512, 8, 64), (8,), [(512,), (8, 64)], 1.3),
        ("out/kernel", (8, 8, 64, 512), (8,), [(8, 64), (512,)], 1.3),
        ("embedding", (1_000_000, 2), (), [(1_000_000,), (2,)], 3.1),
        ("embedding", (1_000_000, 1), (), [(), ()], 2.1),
        ("bias", (24, 1024), (), [(), ()], 2.1),
    ],
)
def test_layers_are_recognized_and_take_little_state(path, shape, stack, factors, max_copies):
    params = jax.ShapeDtypeStruct(shape, jnp.float32)
    for name in path.split("/")[::-1]:
        params = {name: params}
    state = jax.eval_shape(tied_tonga(1.0).init, params)
    tied = optax.tree.get(state, "TiedTongaState")
    for factor, expected in zip((tied.entries, tied.blocks), factors, strict=True):
        basis, _, root_trace = jax.tree.leaves(factor)
        assert (root_trace.shape, basis.shape[len(stack) + 1 :]) == (stack, expected)
    assert sum(array.size for array in jax.tree.leaves(state)) < max_copies * np.prod(shape)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([1, 2, 3, 4, 8, 16, 32, 100, 5000]), min_size=1, max_size=5),
    st.sampled_from(["kernel", "weight", "other"]),
)
def test_no_large_leaf_takes_more_than_3_3_copies(shape, name):
    shape[0] *= -(-10_001 // math.prod(shape))
    state = jax.eval_shape(tied_tonga(1.0).init, {name: jax.ShapeDtypeStruct(shape, "f")})
    assert sum(array.size for array in jax.tree.leaves(state)) <= 3.3 * math.prod(shape)
