"""Checkpoints that releases wrote, which every later release must load. Never regenerate them."""

from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import tonga_optax
from tests.support import compute_relative_error, run_optimizer, sample_normal
from tonga_optax import upgrade_state

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SIZES = {"rank": 2, "refresh_every": 3}
FORMAT_1_OPTIMIZERS = {
    "scale_by_tonga": tonga_optax.scale_by_tonga(**SIZES),
    "scale_by_tied_tonga": tonga_optax.scale_by_tied_tonga(relative_damping=0.3, **SIZES),
    "tonga": tonga_optax.tonga(0.1, relative_damping=0.1, **SIZES),
    "tied_tonga": tonga_optax.tied_tonga(0.1, relative_damping=0.3, **SIZES),
}
SCHEDULE = optax.linear_schedule(0.1, 0, 100)
FORMAT_2_OPTIMIZERS = {
    "tonga": tonga_optax.tonga(SCHEDULE, relative_damping=0.1, **SIZES),
    "tied_tonga": optax.chain(  # the alias's chain without `bypass`, which has no state
        tonga_optax.scale_by_running_norm(),
        tonga_optax.scale_by_side_rms(),
        tonga_optax.precondition_momentum(
            optax.chain(
                tonga_optax.scale_by_tied_tonga(decay=0.7, remainder=0.3, power=0.55, **SIZES),
                tonga_optax.scale_by_unit_rms(0.5),
            )
        ),
        optax.add_decayed_weights(1e-4),
        optax.scale_by_learning_rate(SCHEDULE),
    ),
    "batch_tonga": tonga_optax.batch_tonga(SCHEDULE, damping=0.5),
}
GRADIENTS = {"w": sample_normal(7, 8, 3)}
PARAMS = {"w": GRADIENTS["w"][0]}


def load_checkpoint(name, version="0.1.0"):
    path = STORED_DIRECTORY / f"{name}-{version}.msgpack"
    return flax.serialization.msgpack_restore(path.read_bytes())


def make_target(name, params=PARAMS):
    return jax.eval_shape(FORMAT_1_OPTIMIZERS[name].init, params)


@pytest.mark.parametrize("name", FORMAT_2_OPTIMIZERS)
def test_format_2_checkpoint_gives_stored_next_updates(name):
    stored, optimizer = load_checkpoint(name, "format-2"), FORMAT_2_OPTIMIZERS[name]
    target = jax.eval_shape(optimizer.init, stored["params"])
    state = upgrade_state(stored["state"], target)
    if name != "batch_tonga":  # whose state has gained fields since
        restored = flax.serialization.from_state_dict(target, stored["state"])
        jax.tree.map(np.testing.assert_array_equal, restored, state)

    def take_step(state, inputs):
        gradients, extra_args = inputs
        return optimizer.update(gradients, state, stored["params"], **extra_args)[::-1]

    inputs = stored["next_gradients"], stored["next_extra_args"]
    _, updates = jax.lax.scan(take_step, state, inputs)
    for key, expected in stored["next_updates"].items():
        assert compute_relative_error(np.asarray(updates[key]), expected) < 1e-3


def test_format_2_checkpoint_loads_unchanged_into_tied_tonga():
    stored = load_checkpoint("tied_tonga", "format-2")
    target = jax.eval_shape(tonga_optax.tied_tonga(SCHEDULE, **SIZES).init, stored["params"])
    restored = flax.serialization.from_bytes(target, flax.serialization.to_bytes(stored["state"]))
    jax.tree.map(np.testing.assert_array_equal, restored, upgrade_state(stored["state"], target))


@pytest.mark.parametrize("name", ["scale_by_tonga", "scale_by_tied_tonga"])
def test_format_1_preconditioner_resumes_unchanged(name):
    """Each file holds the state after GRADIENTS, and the updates for GRADIENTS once more."""
    stored, target = load_checkpoint(name), make_target(name)
    state = flax.serialization.from_state_dict(target, stored["state"])
    jax.tree.map(np.testing.assert_array_equal, state, upgrade_state(stored["state"], target))
    updates, _ = run_optimizer(FORMAT_1_OPTIMIZERS[name], GRADIENTS, state)
    assert compute_relative_error(updates["w"], stored["next"]) < 1e-3


@pytest.mark.parametrize("name", ["tonga", "tied_tonga"])
def test_format_1_count_momentum_and_eigenvectors_carry_over(name):
    stored = load_checkpoint(name)["state"]
    state = jax.device_get(upgrade_state(stored, make_target(name)))
    old, new = stored["0"]["1"], state[2].inner[0]
    assert optax.tree.get(state, "count") == state[2].steps == 7
    assert compute_relative_error(state[2].momentum["w"], 0.1 * old["momentum"]["w"]) < 1e-6
    old, new = (old, new) if name == "tonga" else (old["entries"], new.entries)
    np.testing.assert_array_equal(new.basis["w"], old["basis"]["w"])


@pytest.mark.parametrize(
    ("stored_name", "name", "shape"),
    [
        ("tied_tonga", "tonga", (8, 3)),
        ("tied_tonga", "tied_tonga", (9, 3)),
        ("scale_by_tonga", "scale_by_tonga", (9, 3)),
        *[("scale_by_tied_tonga", "scale_by_tied_tonga", s) for s in [(9, 3), (3, 8), (24,)]],
    ],
)
def test_checkpoint_of_other_optimizer_or_model_is_rejected(stored_name, name, shape):
    target = make_target(name, {"w": sample_normal(*shape)})
    with pytest.raises(ValueError, match="another optimizer or model.*w'"):
        upgrade_state(load_checkpoint(stored_name)["state"], target)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("weight", (8, 3)), ("kernel", (4, 40, 30)), ("bias", (4, 6)), ("weight", (8, 4, 1))],
)
def test_checkpoint_with_last_axis_blocks_loads_under_inferred_axes(name, shape):
    """Format 1 of `scale_by_tied_tonga` had the state that `block_axes=-1` has."""
    old, new = (
        jax.eval_shape(optimizer.init, {name: sample_normal(*shape)})
        for optimizer in (tonga_optax.scale_by_tied_tonga(block_axes=a) for a in (-1, None))
    )
    stored = flax.serialization.to_state_dict(jax.tree.map(lambda x: np.ones(x.shape), old))
    state = upgrade_state(stored, new)
    assert state.count == 1
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, new)


def test_whole_train_state_loads():
    target = TrainState.create(apply_fn=None, params=PARAMS, tx=FORMAT_1_OPTIMIZERS["tied_tonga"])
    stored = flax.serialization.to_bytes(target.replace(step=7))
    assert upgrade_state(flax.serialization.msgpack_restore(stored), target).step == 7
    with pytest.raises(TypeError, match="msgpack_restore"):
        upgrade_state(stored, target)


def test_orbax_restore_without_target_loads_inside_wrappers(tmp_path):
    inner = optax.apply_if_finite(FORMAT_1_OPTIMIZERS["tied_tonga"], 1)
    target = optax.chain(optax.clip(1.0), inner).init(PARAMS)
    current = jax.tree.map(lambda array: jax.device_put(np.ones_like(array)), target)
    earlier = (current[0], current[1]._replace(inner_state=load_checkpoint("tied_tonga")["state"]))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, state in (("current", current), ("earlier", earlier)):
            checkpointer.save(tmp_path / name, state)
        checkpointer.wait_until_finished()
        unchanged, upgraded = (
            upgrade_state(checkpointer.restore(tmp_path / name), target)
            for name in ("current", "earlier")
        )
    jax.tree.map(np.testing.assert_array_equal, unchanged, current)
    assert (optax.tree.get(upgraded, "count"), upgraded[1].total_notfinite) == (7, 1)


def compute_stored_model_loss(params, indices):
    x = jnp.asarray(sample_normal(256, 12))[indices]
    hidden = jnp.tanh(x @ params["dense"]["kernel"] + params["dense"]["bias"])
    y = jnp.tanh(hidden @ params["heads"].reshape(24, 20)) @ params["out"]["weight"].T
    y = params["gain"] * (y + y @ params["conv"]["weight"][..., 0, 0].T)
    return jnp.mean((y - jnp.tanh(x @ sample_normal(12, 5, seed=1))) ** 2)


@pytest.mark.parametrize("name", ["tonga", "tied_tonga"])
def test_format_1_training_at_defaults_continues(name):
    """Each file holds the parameters and state after 50 steps, and the losses up to step 90."""
    stored = load_checkpoint(f"{name}-defaults")
    optimizer = getattr(tonga_optax, name)(optax.constant_schedule(3e-3))
    state = upgrade_state(stored["state"], jax.eval_shape(optimizer.init, stored["params"]))

    def take_step(carry, step):
        params, state = carry
        gradients = jax.grad(compute_stored_model_loss)(params, np.arange(32) + 32 * (step % 8))
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), compute_stored_model_loss(params, np.s_[:])

    losses = np.asarray(jax.lax.scan(take_step, (stored["params"], state), np.arange(50, 90))[1])
    assert (np.diff(np.r_[stored["losses"][0], losses]) < 0).all()
    assert losses[-1] < stored["losses"][12]  # format 1's steps were over twice as long
