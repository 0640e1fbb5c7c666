"""Training with Flax and Equinox, and checkpoints with Orbax."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, PartitionSpec

from tests.support import sample_normal
from tonga_optax import join_biases, scale_by_tonga, tied_tonga, tonga

X = sample_normal(64, 8)
Y = np.tanh(X @ sample_normal(8, 2, seed=1))
OPTIMIZERS = {
    "tonga": tonga(0.02),
    "tied_tonga": tied_tonga(0.02),
    "scale_by_tonga": optax.chain(join_biases(scale_by_tonga(refresh_every=4)), optax.sgd(0.3)),
}


class MixedLayers(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(8, (2,), use_bias=False)(nn.Embed(12, 8)(tokens))
        heads = nn.DenseGeneral((2, 4), use_bias=False)(x).reshape(x.shape)
        stack = self.param("stack", nn.initializers.normal(0.2), (2, 8, 8))
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), heads, stack)[0]


TOKENS = np.random.default_rng(0).integers(12, size=(32, 6))


@functools.cache
def init_linen_params():
    return jax.jit(MixedLayers().init)(jax.random.key(0), TOKENS)


@functools.cache
def train_linen_model(factory):
    def compute_loss(params):
        logits, labels = MixedLayers().apply(params, TOKENS), np.roll(TOKENS, -1, 1) % 8
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def take_step(_, state):
        return state.apply_gradients(grads=jax.grad(compute_loss)(state.params))

    @jax.jit
    def compute_final_loss(params):
        optimizer = factory(optax.linear_schedule(0.01, 0, 60))
        state = TrainState.create(apply_fn=None, params=params, tx=optimizer)
        return compute_loss(jax.lax.fori_loop(0, 60, take_step, state).params)

    return float(compute_final_loss(init_linen_params()))


@pytest.mark.parametrize("factory", [tonga, tied_tonga])
def test_linen_trains_every_kind_of_kernel_as_well_as_adamw(factory):
    assert train_linen_model(factory) < train_linen_model(optax.adamw)


@pytest.mark.parametrize("name", ["tonga", "tied_tonga"])
def test_equinox_model_with_integer_array_trains(name):
    model, optimizer = (eqx.nn.Linear(8, 2, key=jax.random.key(0)), np.arange(3)), OPTIMIZERS[name]

    @eqx.filter_value_and_grad
    def compute_loss(model):
        return jnp.mean((jax.vmap(model[0])(X) - Y) ** 2)

    @eqx.filter_jit
    def take_step(model, state):
        loss, gradients = compute_loss(model)
        updates, state = optimizer.update(gradients, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    state = jax.jit(optimizer.init)(eqx.filter(model, eqx.is_array))
    model, state, first_loss = take_step(model, state)
    for _ in range(60):
        model, state, last_loss = take_step(model, state)
    assert last_loss < 0.25 * first_loss


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_annotated_nnx_layer_trains_and_resumes_exactly_from_orbax(name, tmp_path):
    kernel_init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "units"))

    @nnx.jit
    def take_step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(X) - Y) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    with jax.set_mesh(jax.make_mesh((1,), ("units",), (AxisType.Auto,))):
        model = nnx.Linear(8, 2, kernel_init=kernel_init, rngs=nnx.Rngs(0))
        modules = model, nnx.Optimizer(model, OPTIMIZERS[name], wrt=nnx.Param)
        losses = [float(take_step(*modules)) for _ in range(10)]  # stops between two refreshes
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", nnx.state(modules))
            checkpointer.wait_until_finished()
            losses += [float(take_step(*modules)) for _ in range(50)]
            final_arrays = jax.tree.leaves(nnx.state(modules))
            nnx.update(modules, checkpointer.restore(tmp_path / "state", nnx.state(modules)))
        assert [float(take_step(*modules)) for _ in range(50)] == losses[10:]
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(nnx.state(modules)), final_arrays)
    assert losses[-1] < 0.2 * losses[0]
    specs = jax.tree.leaves(nnx.get_partition_spec(nnx.state(modules[1])))
    assert any("units" in spec for spec in specs if isinstance(spec, PartitionSpec))
