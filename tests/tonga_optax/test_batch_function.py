"""`batch_tonga` with `residual_fn`, against dense formulas, SciPy and published minima."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import export

from experiments.reference_problems import load_problems
from tests.support import compute_relative_error, sample_normal
from tonga_optax import batch_tonga
from tonga_optax._least_squares import linearize

PROBLEMS = load_problems()
# Moré, Garbow and Hillstrom's published minima. NIST's certified ones come with the problems.
MINIMA = {"Jennrich-Sampson": 124.362, "Brown-Dennis": 85822.2, "Freudenstein-Roth": 48.9842}
MINIMA |= dict.fromkeys(["Rosenbrock", "Brown badly scaled", "Powell badly scaled", "Box"], 0.0)
NIST_NAMES = ["BoxBOD", "Chwirut2", "DanWood", "Eckerle4", "MGH09", "MGH10", "Rat42", "Rat43"]
NIST_NAMES += ["Misra1a", "Misra1b", "Misra1c", "Misra1d", "Roszman1"]
MINIMA |= {name: PROBLEMS[name].certified_sum_of_squares for name in NIST_NAMES}
GRID = np.linspace(0, 1, 16, dtype=np.float32)


def compute_loss(residual_fn, params, batch):
    return (abs(jax.vmap(residual_fn, (None, 0))(params, batch)) ** 2).sum()


def take_step(optimizer, residual_fn, batch, carry):
    params, state = carry
    gradients = jax.grad(functools.partial(compute_loss, residual_fn))(params, batch)
    updates, state = optimizer.update(
        gradients, state, params, residual_fn=residual_fn, batch=batch
    )
    return optax.apply_updates(params, updates), state


@jax.jit
def solve_reference_problem(index, params):
    """All problems share one compilation: they are padded to 4 parameters and 64 residuals."""

    def compute_padded_residuals(problem, params):
        params = params[: problem.initial_params.shape[1]]
        residuals = jax.vmap(problem.residual_fn, (None, 0))(params, problem.batch).ravel()
        return jnp.pad(residuals, (0, 64 - len(residuals)))

    branches = [functools.partial(compute_padded_residuals, PROBLEMS[name]) for name in MINIMA]
    optimizer = batch_tonga()

    def take_padded_step(carry):
        params, state = carry
        arguments = {
            "residual_fn": lambda p, i: jax.lax.switch(index, branches, p),
            "batch": GRID[:1],
        }
        updates, state = optimizer.update(jnp.ones(4), state, params, **arguments)
        return params + updates, state

    def is_running(carry):
        return ~carry[1][0].converged & (carry[1][0].count < 1000)

    return jax.lax.while_loop(is_running, take_padded_step, (params, optimizer.init(params)))


@pytest.mark.parametrize("name", MINIMA)
def test_reference_problem_reaches_published_minimum(name):
    for params in PROBLEMS[name].initial_params:
        with jax.enable_x64(True):
            arguments = list(MINIMA).index(name), np.pad(params, (0, 4 - len(params)))
            _, (state, _) = jax.device_get(solve_reference_problem(*arguments))
        assert state.converged
        assert state.residual_norm**2 == pytest.approx(MINIMA[name], rel=1e-5, abs=1e-18)


def compute_decay_residual(params, example):
    return params["height"] * jnp.exp(-params["rate"] * example[0]) - example[1]


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, None, None))
def fit_decays(params, y, learning_rate, is_rate_frozen):
    """Returns the final parameters and state, and the loss after each step."""
    frozen = {"height": False, "rate": True}
    freeze = optax.conditionally_transform(optax.freeze(frozen), lambda _: is_rate_frozen)
    optimizer = optax.apply_if_finite(optax.chain(freeze, batch_tonga(learning_rate)), 100)

    def take_recorded_step(carry, _):
        carry = take_step(optimizer, compute_decay_residual, (GRID, y), carry)
        return carry, compute_loss(compute_decay_residual, carry[0], (GRID, y))

    return jax.lax.scan(take_recorded_step, (params, optimizer.init(params)), length=60)


def fit_from_ones(y, learning_rate=1.0, is_rate_frozen=False):
    params = dict.fromkeys(["height", "rate"], np.ones(len(y), np.float32))
    return jax.device_get(fit_decays(params, np.float32(y), learning_rate, is_rate_frozen))


HEIGHTS, RATES = np.array([2, -300, 1e-4, 1e6, 5]), np.array([3, 3, 0.5, 3, 20])
DECAYS = HEIGHTS[:, None] * np.exp(-RATES[:, None] * GRID)


@pytest.mark.parametrize("learning_rate", [0.5, 1.0])
def test_fits_under_vmap_converge_from_distant_initializations(learning_rate):
    (params, state), _ = fit_from_ones(DECAYS, learning_rate)
    np.testing.assert_allclose([params["height"], params["rate"]], [HEIGHTS, RATES], rtol=1e-4)
    assert optax.tree.get(state, "converged").all()
    assert (optax.tree.get(state, "damping") < 1).all()


@given(st.integers(0, 1000), st.floats(0.1, 3))
def test_loss_never_rises(seed, learning_rate):
    y = DECAYS + abs(HEIGHTS[:, None]) * sample_normal(*DECAYS.shape, seed=seed)
    _, losses = fit_from_ones(y, learning_rate)
    assert (losses[:, 1:] <= (1 + 1e-6) * losses[:, :-1]).all()
    assert (losses[:, -1] < np.square(np.exp(-GRID) - y).sum(1)).all()


def test_frozen_leaf_stays_and_others_reach_constrained_minimum():
    (params, _), _ = fit_from_ones(DECAYS, is_rate_frozen=True)
    np.testing.assert_array_equal(params["rate"], 1)
    expected = np.linalg.lstsq(np.exp(-GRID)[:, None], DECAYS.T)[0][0]
    np.testing.assert_allclose(params["height"], expected, rtol=1e-3)


def test_apply_if_finite_skips_fit_with_nan_target():
    y = DECAYS.copy()
    y[1, 3] = np.nan
    (params, state), _ = fit_from_ones(y)
    np.testing.assert_allclose(params["rate"], np.where(np.arange(5) == 1, 1, RATES), rtol=1e-4)
    assert state.total_notfinite.tolist() == [0, 60, 0, 0, 0]


@jax.jit
def fit_with_wrong_derivative(target):
    def compute_residual(params, x):
        return jax.lax.stop_gradient(2 * params * x) - params * x - target * x

    optimizer, params = batch_tonga(), jnp.float32(1)
    step = functools.partial(take_step, optimizer, compute_residual, GRID)
    return jax.lax.fori_loop(0, 20, lambda _, carry: step(carry), (params, optimizer.init(params)))


def test_stalled_fit_is_not_converged_and_has_large_damping():
    params, (state, _) = jax.device_get(fit_with_wrong_derivative(3.0))
    assert params == pytest.approx(1)
    assert not state.converged
    assert state.damping > 1e3


def test_nan_residual_gives_nan_update():
    params, (state, _) = jax.device_get(fit_with_wrong_derivative(np.nan))
    assert np.isnan(params)
    assert not state.accepted
    assert not state.converged


@pytest.mark.parametrize(("size", "is_blocked"), [(40, True), (3, True), (40, False)])
def test_grouped_complex_step_matches_dense_formula(size, is_blocked, monkeypatch):
    """Blocks of at most 4 rows divide neither group, nor the 6 real residuals of an example."""
    if is_blocked:
        monkeypatch.setattr(linearize, "MAX_BLOCK_BYTES", 4 * 4 * (2 * size + 7))
    matrices, vectors = (sample_normal(*s, size, dtype=np.complex64) for s in [(3, 3), (5,)])
    params = {"w": np.zeros(size, np.complex64), "b": np.float32(0)}
    functions = {
        "matrices": lambda params, matrix: matrix @ params["w"] + params["b"] - 1j,
        "vectors": lambda params, vector: (vector @ params["w"]).real - 2,
    }
    optimizer, batch = batch_tonga(damping=0.5), {"matrices": matrices, "vectors": vectors}
    update = functools.partial(optimizer.update, residual_fn=functions)
    actual, _ = jax.jit(lambda p: update(p, optimizer.init(p), p, batch=batch))(params)

    a, b, bias = matrices.reshape(9, size), vectors, np.ones((9, 1))
    x = np.block(
        [[a.real, -a.imag, bias], [a.imag, a.real, 0 * bias], [b.real, -b.imag, 0 * bias[:5]]]
    )
    expected = x.T @ np.linalg.solve(x @ x.T + 0.5 * np.eye(23), np.repeat([0, 1, 2], [9, 9, 5]))
    assert (
        compute_relative_error(np.r_[actual["w"].real, actual["w"].imag, actual["b"]], expected)
        < 1e-4
    )


def compute_network_residual(params, x):
    return jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) @ params[2] - 1


@pytest.mark.optimized
def test_million_parameters_take_under_one_gigabyte():
    *params, batch = (
        jax.ShapeDtypeStruct(shape, "f4") for shape in [(8, 1000), (1000, 1000), (1000,), (1024, 8)]
    )
    optimizer = batch_tonga()
    step = jax.jit(functools.partial(take_step, optimizer, compute_network_residual))
    arguments = batch, (params, jax.eval_shape(optimizer.init, params))
    assert step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 1e9
    with jax.numpy_rank_promotion("raise"):
        assert export.export(step, platforms=["cuda", "tpu"])(*arguments).out_avals[0].shape == (
            8,
            1000,
        )


def test_partition_works_if_residual_fn_supplies_frozen_leaf_and_is_explained_otherwise():
    transforms = {"height": batch_tonga(), "rate": optax.set_to_zero()}
    optimizer = optax.partition(transforms, {"height": "height", "rate": "rate"})
    params = {"height": np.float32(1), "rate": np.float32(3)}

    def trace_update(residual_fn):
        arguments = {"residual_fn": residual_fn, "batch": (GRID, GRID)}
        return jax.eval_shape(
            lambda p: optimizer.update(p, optimizer.init(p), p, **arguments), params
        )

    updates, _ = trace_update(lambda p, example: compute_decay_residual(p | {"rate": 3}, example))
    assert jax.tree.map(np.shape, updates) == {"height": (), "rate": ()}
    with pytest.raises(ValueError, match=r"(?s)optax\.partition.*optax\.freeze"):
        trace_update(compute_decay_residual)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"params": None}, ValueError, "params is required"),
        ({"batch": None}, ValueError, "batch is required"),
        ({"batch": (GRID, GRID[:3])}, ValueError, r"leading axis.*\(16,\), \(3,\)"),
        ({"batch": GRID[:0]}, ValueError, "nonempty"),
        ({"updates": np.ones((16, 2))}, ValueError, r"grads must have the shapes \[\(2,\)\]"),
        ({"residual_fn": GRID}, TypeError, "must be callable"),
        ({"residual_fn": (jnp.add, jnp.add)}, ValueError, "batch must be grouped like residual_fn"),
        ({"residuals": GRID}, TypeError, "got both"),
    ],
)
def test_invalid_call_names_argument_and_shows_valid_call(changes, error, message):
    optimizer, params = batch_tonga(), np.ones(2, np.float32)
    arguments = {"updates": params, "params": params, "residual_fn": jnp.add, "batch": GRID}
    with pytest.raises(error, match=f"(?s){message}.*residual_fn=residual_fn"):
        optimizer.update(state=optimizer.init(params), **arguments | changes)
