"""`batch_tonga` with stored rows, against dense formulas and SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from jax import export

from tests.support import compute_relative_error, is_all_finite, sample_normal
from tonga_optax import _xla, batch_tonga, scale_by_batch_tonga
from tonga_optax._least_squares import jacobian

WIDE, TALL = 10, 30  # row counts, for 12 columns


def split_columns(x):
    """Splits 12 columns into three leaves."""
    return {"a": x[..., :6].reshape(*x.shape[:-1], 2, 3), "b": x[..., 6], "c": x[..., 7:]}


@functools.partial(jax.jit, static_argnames="dtype")
def _run_update(rows, residuals, last_direction, options, dtype):
    optimizer = scale_by_batch_tonga(**options)
    direction = split_columns(last_direction.astype(dtype))
    state = optimizer.init(direction)._replace(direction=direction)
    return optimizer.update(jax.tree.map(split_columns, rows), state, residuals=residuals)[0]


def compute_direction(rows, residuals=None, dtype=None, last_direction=None, **options):
    dtype = np.dtype(dtype or jax.tree.leaves(rows)[0].dtype)
    last_direction = np.zeros(12, dtype) if last_direction is None else last_direction
    direction = _run_update(rows, residuals, last_direction, {"momentum": 0.7} | options, dtype)
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(direction)])


def solve_densely(x, y, damping):
    return x.conj().T @ np.linalg.solve(x @ x.conj().T + damping * np.eye(len(x)), y)


@pytest.mark.parametrize("row_count", [WIDE, TALL])
def test_directions_match_dense_formulas(row_count):
    x, y = sample_normal(row_count, 12, dtype=float), sample_normal(row_count, seed=1, dtype=float)
    last = sample_normal(12, seed=2, dtype=float)
    with jax.enable_x64(True):
        actual = compute_direction(x, y, last_direction=last, damping=0.3)
        expected = 0.7 * last + solve_densely(x, y - 0.7 * x @ last, 0.3)
        assert compute_relative_error(actual, expected) < 1e-12
        actual = compute_direction(x, y, damping=0.0)
        assert compute_relative_error(actual, np.linalg.lstsq(x, y)[0]) < 1e-9


def test_direction_without_residuals_is_natural_gradient():
    x = sample_normal(WIDE, 12, dtype=float)
    expected = np.linalg.solve(x.T @ x / WIDE + 0.3 / WIDE * np.eye(12), x.mean(0))  # section 2
    with jax.enable_x64(True):
        assert compute_relative_error(compute_direction(x, damping=0.3), expected) < 1e-12


def test_default_damping_of_underdetermined_step_follows_residual_norm():
    x, y = sample_normal(WIDE, 12), sample_normal(WIDE, seed=1)
    assert compute_relative_error(compute_direction(x, y), solve_densely(x, y, 0.1 * y @ y)) < 1e-5


def test_refinement_resolves_singular_values_below_gram_rounding():
    left, _, right = np.linalg.svd(sample_normal(WIDE, 12), full_matrices=False)
    x = left * np.geomspace(1, 5e-5, WIDE, dtype="f4") @ right
    recovered = right @ compute_direction(x, x @ right.sum(0), damping=0.0)
    np.testing.assert_allclose(recovered[:7], 1, atol=0.05)
    assert 0.3 < recovered[-1] < 1.5  # as many passes without extrapolation recover about 0.15


@pytest.mark.parametrize("row_count", [WIDE, TALL])
def test_undamped_step_solves_complex_least_squares(row_count):
    x, y = (
        sample_normal(row_count, 12, dtype=complex),
        sample_normal(row_count, seed=1, dtype=complex),
    )
    with jax.enable_x64(True):
        actual = compute_direction(x, y, damping=0.0)
    assert compute_relative_error(actual, np.linalg.lstsq(x, y)[0]) < 1e-9


def test_real_and_complex_values_mix():
    x, y = sample_normal(7, 12, dtype=complex), sample_normal(7, seed=1, dtype=complex)
    with jax.enable_x64(True):
        expected = solve_densely(np.hstack([x.real, -x.imag]), y.real, 0.3)
        actual = compute_direction(x, y.real, damping=0.3)
        assert compute_relative_error(actual, expected[:12] + 1j * expected[12:]) < 1e-12
        expected = solve_densely(np.vstack([x.real, x.imag]), np.r_[y.real, y.imag], 0.3)
        assert compute_relative_error(compute_direction(x, y, float, damping=0.3), expected) < 1e-12


@pytest.mark.parametrize("row_count", [WIDE, TALL])
def test_groups_and_vector_residuals_are_further_rows(row_count, monkeypatch):
    x, y = sample_normal(row_count, 12), sample_normal(row_count, seed=1)
    expected = compute_direction(x, y)
    monkeypatch.setattr(jacobian, "MAX_CONCATENATED_SIZE", 0)
    rows = {"interior": x[:6].reshape(3, 2, 12), "boundary": x[6:]}
    actual = compute_direction(rows, {"interior": y[:6].reshape(3, 2), "boundary": y[6:]})
    assert compute_relative_error(actual, expected) < 1e-4


@given(st.floats(-25, 25), st.sampled_from([(WIDE, True), (WIDE, False), (TALL, True)]))
def test_direction_is_invariant_to_loss_scale(log_scale, case):
    (row_count, has_residuals), scale = case, np.float32(10**log_scale)
    x, y = sample_normal(row_count, 12), sample_normal(row_count, seed=1)
    expected, actual = (
        compute_direction(factor * x, factor * y if has_residuals else None)
        for factor in (1, scale)
    )
    assert compute_relative_error(actual, expected) < 1e-3


@given(st.lists(st.floats(-8, 8), min_size=12, max_size=12))
def test_overdetermined_direction_is_invariant_to_parameter_units(log_units):
    x, y, units = sample_normal(TALL, 12), sample_normal(TALL, seed=1), 10 ** np.float32(log_units)
    actual = units * compute_direction(x * units, y)
    assert compute_relative_error(actual, compute_direction(x, y)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"damping": 0.0}], ids=["adaptive", "undamped"])
@pytest.mark.parametrize("row_count", [WIDE, TALL])
def test_degenerate_batches_give_finite_descent_direction(options, row_count):
    x, y = sample_normal(row_count, 12), sample_normal(row_count, seed=1)
    low_rank, index = (
        sample_normal(row_count, 2) @ sample_normal(2, 12, seed=2),
        np.arange(row_count),
    )
    for rows, residuals in (
        (x[index % 3], y[index % 3]),
        (low_rank, 1e-7 * low_rank[:, 0]),
        (x * np.geomspace(1e-20, 1e18, row_count, dtype="f4")[:, None], y),
        (1e-30 * x, 1e30 * y),
    ):
        direction = compute_direction(rows, residuals, **options).astype(float)
        assert np.isfinite(direction).all()
        assert residuals @ (rows @ direction) >= 0
    for rows, residuals in ((x, 0 * y), (0 * x, y), (0 * x, 0 * y)):
        assert not compute_direction(rows, residuals, **options).any()
    assert np.isnan(compute_direction(x, np.where(index, y, np.nan), **options)).all()


def test_zero_rows_without_residuals_give_zero_direction():
    assert not compute_direction(np.zeros((WIDE, 12), np.float32)).any()
    with jax.enable_x64(True):
        assert not compute_direction(np.zeros((WIDE, 12)), damping=0.0).any()


@pytest.mark.parametrize(
    ("rows", "residuals", "message"),
    [
        (sample_normal(12), sample_normal(5), "leading axis"),
        (sample_normal(12), None, "leading axis"),
        (sample_normal(5, 12), sample_normal(4), r"shape \(5,\) .* got \(4,\)"),
        (sample_normal(5, 12), sample_normal(5, 1), r"got \(5, 1\)"),
        (sample_normal(5, 12), (sample_normal(5), sample_normal(5)), "grouped"),
    ],
)
def test_invalid_call_shows_valid_calls(rows, residuals, message):
    with pytest.raises(ValueError, match=f"(?s){message}.*residual_fn=.*jax.vmap"):
        compute_direction(rows, residuals)


@pytest.mark.parametrize(
    ("optimizer", "name", "error", "message"),
    [
        (batch_tonga(), "residual", TypeError, "takes residuals or residual_fn, got residual"),
        (optax.apply_if_finite(batch_tonga(), 5), "residuals", ValueError, "residual_fn="),
        (optax.masked(batch_tonga(), [True, False]), "residuals", ValueError, "optax.freeze"),
    ],
)
def test_unsupported_call_names_alternative(optimizer, name, error, message):
    params, column = [np.float32(0)] * 2, sample_normal(5)
    with pytest.raises(error, match=message):
        jax.eval_shape(
            lambda: optimizer.update([column] * 2, optimizer.init(params), params, **{name: column})
        )


@pytest.mark.optimized
def test_chunks_add_up_and_rows_are_not_copied(monkeypatch):
    monkeypatch.setattr(_xla, "CHUNK_ELEMENT_COUNT", 2**13)
    x, y = sample_normal(64, 10_000), sample_normal(64, seed=1)
    optimizer = scale_by_batch_tonga(damping=1.0)
    state = optimizer.init(x[0])
    update = jax.jit(optimizer.update).lower(x, state, residuals=y).compile()
    actual = np.asarray(update(x, state, residuals=y)[0])
    assert compute_relative_error(actual, solve_densely(x, y, 1)) < 1e-4
    if jax.default_backend() == "cpu":
        assert update.memory_analysis().temp_size_in_bytes < x.nbytes / 3


def fit_params(optimizer, compute_residual, params, batches, *, pass_rows=True):
    def take_step(carry, batch):
        params, state = carry
        residuals, rows = jax.vmap(jax.value_and_grad(compute_residual), (None, 0))(params, batch)
        gradients = rows if pass_rows else jax.tree.map(lambda row: residuals @ row, rows)
        updates, state = optimizer.update(gradients, state, params, residuals=residuals)
        return (optax.apply_updates(params, updates), state), residuals.std()

    return jax.lax.scan(take_step, (params, optimizer.init(params)), batches)


def test_network_fits_far_more_closely_than_with_adam():
    batches = np.tile(np.linspace(-1, 1, 64, dtype="f4"), (500, 1))
    params = list(sample_normal(3, 16) * np.float32([[2], [1], [0.1]]))

    def compute_residual(params, x):
        return jnp.tanh(params[0] * x + params[1]) @ params[2] - jnp.sin(4 * x)

    fit = jax.jit(fit_params, static_argnums=(0, 1), static_argnames="pass_rows")
    optimizer, adam = (
        f(optax.linear_schedule(r, 0, 500)) for f, r in [(batch_tonga, 0.3), (optax.adam, 0.03)]
    )
    carry, errors = jax.device_get(fit(optimizer, compute_residual, params, batches))
    assert is_all_finite(carry)
    assert (
        errors[-1]
        < 0.1 * np.asarray(fit(adam, compute_residual, params, batches, pass_rows=False)[1])[-1]
    )


GRID = np.linspace(0, 1, 32)
CURVES = {
    "line": lambda p, x, xp: p[0] * x + p[1],
    "decay": lambda p, x, xp: p[0] * xp.exp(-p[1] * x),
    "two_exponentials": lambda p, x, xp: xp.exp(p[0] * x) + xp.exp(p[1] * x),
}


@jax.jit
def fit_curve(curve_index, params, x, y):
    def compute_residual(params, example):
        branches = [functools.partial(curve, xp=jnp) for curve in CURVES.values()]
        return jax.lax.switch(curve_index, branches, params, example[0]) - example[1]

    optimizer = batch_tonga(optax.linear_schedule(0.5, 0, len(x)))
    return fit_params(optimizer, compute_residual, params, (x, y))[0][0]


def fit_on_batches(name, initial_params, x, y, indices):
    arrays = map(np.float32, (initial_params, x[indices], y[indices]))
    return np.asarray(fit_curve(list(CURVES).index(name), *arrays), float)


@pytest.mark.parametrize(
    ("name", "x", "initial_params", "true_params"),
    [
        *[("line", GRID, (1, 1), params) for params in [(200, 100), (-1e5, 3), (1e9, 1e9)]],
        *[("decay", GRID, (1, 1), p) for p in [(100, 3), (-300, 3), (1e-4, 3), (5, 30), (1e6, 3)]],
        ("line", 1990 + 30 * GRID, (0, 0), (-2, 4100)),
        ("line", 1e5 * GRID, (0, 0), (3e-8, 1e-3)),
        ("decay", 1e3 * GRID, (7e3, 1e-3), (9e3, 4e-3)),
    ],
)
def test_curve_fit_reaches_scipys_minimum_in_any_units(name, x, initial_params, true_params):
    clean = CURVES[name](true_params, x, np)
    y = clean + 0.02 * clean.std() * sample_normal(32)
    expected = (
        scipy.optimize.least_squares(
            lambda p: (CURVES[name](p * true_params, x, np) - y) / y.std(), [1, 1], method="lm"
        ).x
        * true_params
    )
    full_batches = np.tile(np.arange(32), (200, 1))
    actual = fit_on_batches(name, initial_params, x, y, full_batches)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    minibatches = np.random.default_rng(0).integers(32, size=(200, 32))
    actual = fit_on_batches(name, initial_params, x, y, minibatches)
    losses = [np.square(CURVES[name](p, x, np) - y).sum() for p in (actual, expected)]
    assert losses[0] < 1.05 * losses[1]


def test_large_residual_problem_with_singular_jacobian_converges():
    """Jennrich and Sampson's problem, with each point three times. Its minimum is 124.362."""
    x = np.arange(1.0, 11)
    params = fit_on_batches(
        "two_exponentials", (0.3, 0.4), x, 2 + 2 * x, np.tile(np.arange(10), (200, 3))
    )
    loss = np.square(CURVES["two_exponentials"](params, x, np) - 2 - 2 * x).sum()
    assert loss == pytest.approx(124.362, rel=1e-5)


def test_bfloat16_rows_and_injected_hyperparameters_give_bfloat16_update():
    x, y = sample_normal(5, 12).astype(jnp.bfloat16), sample_normal(5, seed=1)
    optimizer = optax.inject_hyperparams(batch_tonga)(1.0)
    update, state = jax.jit(lambda: optimizer.update(x, optimizer.init(x[0]), residuals=y))()
    assert (update.dtype, optax.tree.get(state, "direction").dtype) == (x.dtype, np.float32)
    expected = solve_densely(np.float32(x), y, 0.1 * y @ y)
    assert compute_relative_error(-np.asarray(update, "f4"), expected) < 0.01


def test_step_is_differentiable_and_lowers_for_accelerators():
    x, y, optimizer = (
        sample_normal(5, 12),
        sample_normal(5, seed=1),
        scale_by_batch_tonga(damping=0.5),
    )
    step = jax.jit(lambda x, y: optimizer.update(x, optimizer.init(x[0]), residuals=y)[0])
    with jax.numpy_rank_promotion("raise"):
        actual = np.asarray(jax.jit(jax.jacrev(step, 1))(x, y))
    assert compute_relative_error(actual, solve_densely(x, np.eye(5), 0.5)) < 1e-3
    assert export.export(step, platforms=["cuda", "tpu"])(x, y).out_avals[0].shape == (12,)
