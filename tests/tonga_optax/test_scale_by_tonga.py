"""scale_by_tonga against the dense oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import run_dense_tonga
from tests.support import (
    compute_max_step_error,
    compute_relative_error,
    run_optimizer,
    sample_normal,
)
from tonga_optax import _tree, diagnostics, join_biases, scale_by_tonga, shrink_by_tonga
from tonga_optax._leaf import block_solver, linalg

SIZES = {"rank": 3, "refresh_every": 6}


def sample_gradients(step_count, *shape, dtype=np.float32):
    """Gradients with a nonzero mean and a decaying spectrum, like real ones."""
    spectrum = 0.9 ** np.arange(np.prod(shape)).reshape(shape[::-1]).T ** 0.8
    return (
        sample_normal(step_count, *shape, dtype=dtype) * spectrum
        + 0.3 * sample_normal(*shape, seed=1)
    ).astype(dtype)


def compute_unit_oracle(gradients, **options):
    return np.stack(
        [
            run_dense_tonga(gradients[..., unit], **options)[0]
            for unit in range(gradients.shape[-1])
        ],
        -1,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
@pytest.mark.parametrize("entry_count", [1, 3, 17, 80])
def test_paper_defaults_match_oracle(dtype, tolerance, entry_count):
    gradients = sample_gradients(160, entry_count, 2, dtype=dtype)
    dampings = np.array([0.01, 1, 100], dtype) * np.square(gradients).sum(1).mean()
    with jax.enable_x64(dtype is np.float64):
        optimizer = optax.inject_hyperparams(scale_by_tonga)()
        run_steps = jax.jit(
            lambda s: jax.lax.scan(
                lambda s, gradients: optimizer.update(gradients, s)[::-1], s, gradients
            )[1]
        )
        for damping in dampings:
            state = optimizer.init(gradients[0])
            state.hyperparams["damping"] = jnp.asarray(damping)
            assert (
                compute_max_step_error(
                    np.asarray(run_steps(state)), compute_unit_oracle(gradients, damping=damping)
                )
                < tolerance
            )


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.9},
        {"momentum": 0.8, "nesterov": True, "damping": 0.0, "relative_damping": 0.3},
        {"damping": lambda step: 1 + 0.1 * step, "relative_damping": 1.0, "decay": 1.0},
        {"rank": 7, "refresh_every": 1, "relative_damping": 0.5},
        {"decay": 0.01, "refresh_every": 50},
    ],
)
def test_options_match_oracle(options):
    gradients = sample_gradients(120, 20, 3)
    actual, _ = run_optimizer(scale_by_tonga(**SIZES | options), gradients)
    assert compute_max_step_error(actual, compute_unit_oracle(gradients, **SIZES | options)) < 1e-3


def test_shrinking_is_the_natural_gradient_times_the_damping():
    gradients, options = sample_gradients(20, 24), SIZES | {"decay": 0.9, "relative_damping": 0.3}
    natural = run_dense_tonga(gradients, **options, damping=0.0)[0]
    shrunk, _ = run_optimizer(shrink_by_tonga(**options), gradients)
    cosines = np.vecdot(shrunk, natural) / np.linalg.norm(shrunk, axis=1)
    np.testing.assert_allclose(cosines, np.linalg.norm(natural, axis=1), rtol=1e-4)
    np.testing.assert_allclose(shrunk[0], gradients[0] * 0.3 / 1.3, atol=1e-5)


@pytest.mark.parametrize(("entry_count", "momentum"), [(4, None), (20, None), (20, 0.9)])
def test_complex_gradients_use_hermitian_products(entry_count, momentum):
    gradients = sample_gradients(30, entry_count, 2, dtype=np.complex64)
    actual, _ = run_optimizer(scale_by_tonga(**SIZES, momentum=momentum), gradients)
    assert (
        compute_max_step_error(actual, compute_unit_oracle(gradients, **SIZES, momentum=momentum))
        < 1e-4
    )


@pytest.mark.parametrize("axes", [(), 0, (0, 2), (-1, 1), (0, 1, 2)])
def test_block_axes_select_blocks(axes):
    gradients = sample_gradients(20, 4, 3, 5)
    actual, _ = run_optimizer(
        scale_by_tonga(**SIZES, block_axes=lambda _: {"w": axes}), {"w": gradients}
    )
    array_axes = [axis % 3 + 1 for axis in np.atleast_1d(axes).astype(int)]
    block_count = int(np.prod([gradients.shape[axis] for axis in array_axes]))

    def to_unit_columns(x):
        return np.moveaxis(x, array_axes, range(-len(array_axes), 0)).reshape(20, -1, block_count)

    assert (
        compute_max_step_error(
            to_unit_columns(actual["w"]), compute_unit_oracle(to_unit_columns(gradients), **SIZES)
        )
        < 1e-4
    )


def test_flatten_gives_the_full_matrix():
    gradients = {"a": sample_gradients(30, 4, 5), "b": sample_normal(30, 3)}
    actual, _ = run_optimizer(optax.flatten(scale_by_tonga(**SIZES)), gradients)
    flat = [np.concatenate([t["a"].reshape(30, -1), t["b"]], 1) for t in (actual, gradients)]
    assert compute_max_step_error(flat[0], run_dense_tonga(flat[1], **SIZES)[0]) < 1e-4


def test_join_biases_pairs_each_layout_and_skips_mismatches():
    kernel, bias, other = sample_gradients(20, 18, 4), sample_normal(20, 4), sample_normal(20, 5)
    tree = {
        "flax": {"kernel": kernel.reshape(20, 3, 6, 4), "bias": bias},
        "equinox": {"weight": kernel.swapaxes(1, 2), "bias": bias},
        "mismatched": {"w": kernel, "b": other},
    }
    actual, _ = run_optimizer(join_biases(scale_by_tonga(**SIZES)), tree)
    joined = compute_unit_oracle(np.concatenate([kernel, bias[:, None]], 1), **SIZES)
    assert (
        compute_relative_error(actual["flax"]["kernel"].reshape(kernel.shape), joined[:, :-1])
        < 1e-4
    )
    assert compute_relative_error(actual["equinox"]["weight"].swapaxes(1, 2), joined[:, :-1]) < 1e-4
    assert compute_relative_error(actual["flax"]["bias"], joined[:, -1]) < 1e-4
    assert compute_relative_error(actual["equinox"]["bias"], joined[:, -1]) < 1e-4
    assert (
        compute_relative_error(actual["mismatched"]["b"], run_dense_tonga(other, **SIZES)[0]) < 1e-4
    )


@jax.jit
def run_with_damping(gradients, damping):
    optimizer = scale_by_tonga(**SIZES, damping=damping)
    return jax.lax.scan(
        lambda s, gradients: optimizer.update(gradients, s)[::-1],
        optimizer.init(gradients[0]),
        gradients,
    )[1]


@given(st.integers(0, 1000), st.floats(-17, 17), st.floats(-2, 2))
def test_any_scale_matches_oracle_and_norm_bound(seed, log_scale, log_damping):
    gradients = sample_normal(20, 24, seed=seed) * np.float32(10**log_scale)
    damping = np.float32(24 * 10 ** (2 * log_scale + log_damping))
    actual = np.asarray(run_with_damping(gradients, damping), float)
    assert (
        compute_max_step_error(
            actual, run_dense_tonga(gradients, **SIZES, damping=float(damping))[0]
        )
        < 1e-3
    )
    assert np.linalg.norm(actual, axis=1).max() <= 0.5001 / np.sqrt(damping)


def test_no_drift_in_100_000_steps_past_a_saturated_counter():
    gradients, options = (
        sample_gradients(100_000, 12),
        {"rank": 2, "refresh_every": 7, "decay": 0.9},
    )
    optimizer = scale_by_tonga(**options)
    state = optimizer.init(gradients[0])._replace(count=jnp.int32(2**31 - 5))
    actual, state = run_optimizer(optimizer, gradients, state)
    assert state.count == 2**31 - 1
    assert (
        compute_max_step_error(
            actual[-100:], run_dense_tonga(gradients[-(100_000 % 7 + 700) :], **options)[0][-100:]
        )
        < 1e-3
    )


@pytest.mark.parametrize("step_count", [12, 15])
def test_eigenpairs_rebuild_the_covariance(step_count):
    gradients = sample_gradients(step_count, 20, 2)
    _, state = run_optimizer(optax.chain(scale_by_tonga(**SIZES), optax.sgd(1.0)), {"w": gradients})
    values, vectors = (part[1] for part in diagnostics.eigenpairs(state)["w"])
    assert (
        compute_relative_error(
            vectors.T * values @ vectors, run_dense_tonga(gradients[..., 1], **SIZES)[1]
        )
        < 1e-4
    )
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(9), atol=1e-10)


def test_a_failed_eigh_keeps_the_old_basis(monkeypatch):
    gradients, optimizer = sample_gradients(12, 20), scale_by_tonga(**SIZES, decay=1.0)
    _, before = run_optimizer(optimizer, gradients[:6])
    monkeypatch.setattr(linalg, "compute_eigenpairs", lambda m: (m[..., 0] * jnp.nan, m * jnp.nan))
    _tree._apply_to_group.clear_cache()
    _, after = run_optimizer(scale_by_tonga(**SIZES, decay=1.0), gradients[6:], before)
    _tree._apply_to_group.clear_cache()
    old, new = (diagnostics.eigenpairs(state).values for state in (before, after))
    np.testing.assert_allclose(new, old, rtol=1e-4, atol=1e-6)


def test_accelerator_solver_matches_cpu_solver():
    x = sample_normal(4, 6, 20)
    matrix, rhs = np.einsum("bip,bjp->ijb", x, x) / 30, sample_normal(6, 4)
    expected = jax.jit(block_solver.solve_by_cholesky)(matrix, rhs, 6, 1e-6)
    assert compute_relative_error(jax.jit(block_solver.solve_by_lu)(matrix, rhs), expected) < 1e-5


@pytest.mark.optimized
def test_large_leaves_neither_hang_nor_copy_the_basis():
    params = [sample_normal(500, 200, seed=seed) for seed in range(3)]
    optimizer = optax.partition({0: scale_by_tonga(), 1: scale_by_tonga(rank=6)}, [0, 0, 1])
    state = optimizer.init(params)
    take_step = jax.jit(optimizer.update, donate_argnums=1).lower(params, state).compile()
    assert take_step.memory_analysis().temp_size_in_bytes < 3 * 55 * params[0].nbytes
    for _ in range(51):
        updates, state = take_step(params, state)
    assert all(np.vdot(u, gradients) > 0 for u, gradients in zip(updates, params, strict=True))


@pytest.mark.optimized
def test_a_step_needs_far_less_memory_than_its_basis():
    params, optimizer = jax.ShapeDtypeStruct((100_000, 4), jnp.float32), scale_by_tonga()
    state = jax.eval_shape(optimizer.init, params)
    take_step = jax.jit(optimizer.update, donate_argnums=1).lower(params, state).compile()
    assert take_step.memory_analysis().temp_size_in_bytes < 0.25 * 4 * state.basis.size


def test_approximation_errors_match_dense_matrices():
    samples = {"b": sample_normal(50, 3), "w": sample_gradients(50, 4, 2)}
    errors = diagnostics.approximation_errors(samples, [1, 2])
    flat = np.concatenate([samples["b"], samples["w"][..., 0], samples["w"][..., 1]], 1).astype(
        float
    )
    covariance, block = flat.T @ flat, np.repeat([0, 1, 2], [3, 4, 4])

    def truncate_matrix(matrix, rank):
        values, vectors = np.linalg.eigh(matrix)
        return (vectors * values)[:, -rank:] @ vectors[:, -rank:].T

    blocks = [covariance * np.outer(block == i, block == i) for i in range(3)]
    expected = [
        np.diag(np.diag(covariance)),
        sum(blocks),
        sum(truncate_matrix(bias, 2) for bias in blocks),
        truncate_matrix(covariance, 2),
    ]
    actual = [errors.diagonal, errors.blocks, errors.block_low_rank[1], errors.low_rank[1]]
    np.testing.assert_allclose(
        actual, [compute_relative_error(m, covariance) ** 2 for m in expected], rtol=1e-6
    )
