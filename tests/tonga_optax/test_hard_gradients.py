"""Zero, constant, extreme and non-finite gradients, also inside Optax's wrappers."""

import functools
import math

import jax
import numpy as np
import optax
import pytest

from tests.support import compute_relative_error, is_all_finite, run_optimizer, sample_normal
from tests.tonga_optax.factories import (
    ALIASES,
    FACTORIES,
    LEARNING_RATE,
    SHAPE,
    parametrize_aliases,
    parametrize_all,
)
from tonga_optax import scale_by_tonga

STEP_COUNT = 2400
NOISE, MEAN = sample_normal(STEP_COUNT, *SHAPE), sample_normal(*SHAPE, seed=1)


@functools.cache
def compile_steps(name):
    """The loop's length is traced, so that all tests share one compilation."""
    optimizer, params = FACTORIES[name](), np.zeros(SHAPE, np.float32)

    def run_steps(gradients, step_count):
        def take_step(step, carry):
            update, state = optimizer.update(gradients[step], carry[1], params)
            return carry[0].at[step].set(update), state

        return jax.lax.fori_loop(0, step_count, take_step, (0 * gradients, optimizer.init(params)))

    is_slow = name == "scale_by_tonga"  # with 55 columns, it runs longer than it compiles
    return jax.jit(run_steps, compiler_options={"xla_backend_optimization_level": int(is_slow)})


def compute_updates(name, gradients):
    padded = np.resize(gradients.astype(np.float32), NOISE.shape)
    updates, state = compile_steps(name)(padded, len(gradients))
    return np.asarray(updates)[: len(gradients)], state


def compute_directions(name, gradients):
    """Returns updates with the gradient's sign, and checks that they and the state are finite."""
    updates, state = compute_updates(name, gradients)
    assert is_all_finite((state, updates))
    return updates.astype(float) * (-1 / LEARNING_RATE if name in ALIASES else 1)


@functools.cache
def compute_noise_directions(name):
    return compute_directions(name, NOISE)


def compute_rms(x):
    return np.sqrt(np.mean(np.square(x)))


@parametrize_all
@pytest.mark.parametrize("index", [np.s_[:], np.s_[:, 2], np.s_[0]], ids=["all", "unit", "row"])
def test_updates_decay_under_zero_gradients_and_then_recover(name, index):
    gradients, baseline = NOISE.copy(), compute_noise_directions(name)
    for interval in (gradients[:5], gradients[50:2200]):
        np.moveaxis(interval, 0, -1)[index] = 0
    directions = np.moveaxis(compute_directions(name, gradients), 0, -1)[index]
    assert not directions[..., :5].any()
    assert abs(directions[..., 1500:2200]).max() < 0.02 * compute_rms(baseline)
    assert 0.5 < compute_rms(directions[..., 2300:]) / compute_rms(baseline[2300:]) < 2


@parametrize_all
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e4, 1e18])
def test_constant_gradient_gives_descent_direction(name, scale):
    gradients = np.broadcast_to(sample_normal(*SHAPE), (610, *SHAPE))
    assert ((compute_directions(name, scale * gradients) * gradients).sum((1, 2)) > 0).all()


@parametrize_aliases
@pytest.mark.parametrize("scale", [1e-20, 1e18])
def test_updates_are_invariant_to_loss_scale(name, scale):
    expected, power_of_two = compute_noise_directions(name), 2.0 ** round(math.log2(scale))
    actual = compute_directions(name, power_of_two * NOISE[:30])
    assert compute_relative_error(actual, expected[:30]) < 1e-5
    # Any other factor rounds the gradients, and each step amplifies that difference.
    actual = compute_directions(name, scale * NOISE[:10])
    assert compute_relative_error(actual, expected[:10]) < 1e-3


@parametrize_aliases
@pytest.mark.parametrize("step", [0, 1, 300])
def test_progress_recovers_within_20_steps_of_spike(name, step):
    def compute_progress(gradients):
        return (compute_directions(name, gradients)[step + 20 :] * MEAN).sum()

    gradients = NOISE[: step + 60] + MEAN
    expected = compute_progress(gradients)
    gradients[step] *= 1e6
    assert compute_progress(gradients) == pytest.approx(expected, rel=0.15)


@parametrize_all
@pytest.mark.parametrize("steps", [np.s_[0], np.s_[300], np.s_[300:]], ids=str)
def test_direction_descends_after_spike_or_jump_in_scale(name, steps):
    gradients = NOISE[:800] + MEAN
    scaled = gradients.copy()
    scaled[steps] *= 1e6
    assert ((compute_directions(name, scaled) * gradients).sum((1, 2))[-100:] > 0).all()


@pytest.mark.parametrize("momentum", [None, 0.0])
@pytest.mark.parametrize("entry_count", [3, 40])
def test_zero_damping_gives_descent_direction(momentum, entry_count):
    gradients = sample_normal(120, 2) @ sample_normal(2, entry_count, seed=1)
    gradients += 1e-4 * sample_normal(120, entry_count, seed=2)
    updates, state = run_optimizer(scale_by_tonga(damping=0.0, momentum=momentum), gradients)
    assert is_all_finite((updates, state))
    assert ((updates * gradients).sum(1) > 0).all()


@parametrize_all
def test_nan_gradient_gives_nan_update(name):
    gradients = NOISE[:7].copy()
    gradients[6, 0, 0] = np.nan
    assert np.isnan(compute_updates(name, gradients)[0][6]).any()


@parametrize_all
def test_wrappers_and_vmap_give_unwrapped_updates(name):
    """One compilation covers inject_hyperparams, MultiSteps, apply_if_finite, masked and vmap."""
    factory, runs, nan_step = FACTORIES[name], NOISE[:110].reshape(2, 55, *SHAPE), 12
    static_args = factory.keywords.keys() & {"refresh_every"}
    optimizer = optax.inject_hyperparams(factory.func, static_args)(
        *factory.args, **factory.keywords
    )
    optimizer = optax.apply_if_finite(optax.MultiSteps(optimizer, 2), 3)
    optimizer = optax.masked(optimizer, {"inner": True, "outer": False})
    optimizer = optax.partition({0: optimizer}, {"inner": 0, "outer": 0})
    inner = np.insert(np.repeat(runs, 2, axis=1), nan_step, runs[:, 0], axis=1)
    inner[:, nan_step, 0, 0] = np.nan
    gradients = {"inner": inner, "outer": sample_normal(2, 111, 2)}

    def run_steps(gradients):
        params = jax.tree.map(lambda g: 0 * g[0], gradients)
        state = optimizer.init(params)
        return jax.lax.scan(lambda s, g: optimizer.update(g, s, params)[::-1], state, gradients)[1]

    updates = jax.device_get(jax.jit(jax.vmap(run_steps))(gradients))
    np.testing.assert_array_equal(updates["outer"], gradients["outer"])
    assert not updates["inner"][:, nan_step].any()
    for run, run_updates in zip(runs, updates["inner"], strict=True):
        actual, expected = np.delete(run_updates, nan_step, 0)[1::2], compute_updates(name, run)[0]
        for step_count, tolerance in {9: 1e-4, 12: 1e-3, 55: 1e-2}.items():
            assert compute_relative_error(actual[:step_count], expected[:step_count]) < tolerance
