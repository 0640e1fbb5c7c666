"""The optimizers on several devices. tests/distributed.py runs these checks in a subprocess."""

import functools
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tonga_optax
from tests.support import compute_relative_error, sample_normal
from tonga_optax._least_squares import linearize

OPTIMIZERS = {
    "scale_by_tonga": tonga_optax.scale_by_tonga(refresh_every=3),
    "tonga": tonga_optax.tonga(0.1),
    "tied_tonga": tonga_optax.tied_tonga(0.1, rank=4),
}
KERNEL = sample_normal(64, 32)
INPUTS, ERRORS = sample_normal(5, 16, 64, seed=1), sample_normal(5, 16, 32, seed=2)
GRADIENTS = INPUTS.mT @ ERRORS


def shard_array(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda i: array[i])


def make_zero_state(optimizer):
    return jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(optimizer.init, KERNEL)
    )


def run_updates(update_fn, state, gradients, params):
    """Returns the last update and the final state."""
    for gradient in gradients:
        update, state = update_fn(gradient, state, params)
    return update, state


def check_sharded_parameters(name, expected, mesh, spec):
    optimizer, params = OPTIMIZERS[name], shard_array(KERNEL, mesh, spec)
    shardings = tonga_optax.state_shardings(optimizer, params)
    state = jax.jit(optimizer.init, out_shardings=shardings)(params)
    update_fn = jax.jit(optimizer.update).lower(params, state, params).compile()
    gradients = [shard_array(gradient, mesh, spec) for gradient in GRADIENTS]
    update, state = run_updates(update_fn, state, gradients, params)
    for shard in update.addressable_shards:
        assert compute_relative_error(np.asarray(shard.data), expected[shard.index]) < 1e-3
    for array in jax.tree.leaves(state):
        if (64 if spec[0] else 32) in array.shape:
            assert array.addressable_shards[0].data.size * mesh.size == array.size
    if not spec[0] and name != "tied_tonga":
        assert "all-gather" not in update_fn.as_text()
        assert "all-to-all" not in update_fn.as_text()


def check_data_parallel(name, expected, mesh):
    optimizer = OPTIMIZERS[name]
    update_fn = jax.jit(lambda batch, *rest: optimizer.update(batch[0].T @ batch[1], *rest))
    state, params = jax.tree.map(
        lambda x: shard_array(x, mesh, P()), (make_zero_state(optimizer), KERNEL)
    )
    batches = jax.tree.map(
        lambda x: shard_array(x, mesh, P("x")), list(zip(INPUTS, ERRORS, strict=True))
    )
    update, _ = run_updates(update_fn, state, batches, params)
    assert compute_relative_error(np.asarray(update.addressable_shards[0].data), expected) < 1e-3


def check_optimizer(name, auto_mesh, *meshes_and_specs):
    optimizer = OPTIMIZERS[name]
    update, _ = run_updates(
        jax.jit(optimizer.update), make_zero_state(optimizer), GRADIENTS, KERNEL
    )
    check_data_parallel(name, np.asarray(update), auto_mesh)
    for mesh, spec in meshes_and_specs:
        check_sharded_parameters(name, np.asarray(update), mesh, spec)


def check_linen_boxes(optimizer, mesh):
    kernel = nn.Partitioned(KERNEL, (None, "x"))
    shardings = nn.get_sharding(jax.eval_shape(optimizer.init, kernel), mesh)
    state = jax.jit(optimizer.init, out_shardings=shardings)(kernel)
    for array in jax.tree.leaves(state):
        shard_count = mesh.size if 32 in array.shape else 1
        assert array.addressable_shards[0].data.size * shard_count == array.size
    outputs = jax.eval_shape(optimizer.update, kernel, state, kernel)
    assert jax.tree.structure(outputs) == jax.tree.structure((kernel, state))


def check_sharded_rows(rows, mesh):
    optimizer, residuals = tonga_optax.batch_tonga(1.0, damping=0.5), sample_normal(16)
    update_fn = jax.jit(lambda p, x, y: optimizer.update(x, optimizer.init(p), p, residuals=y)[0])
    expected = -rows.T @ np.linalg.solve(rows @ rows.T + 0.5 * np.eye(16), residuals)
    batch = [shard_array(array, mesh, P("x")) for array in (rows, residuals)]
    actual = update_fn(shard_array(0 * rows[0], mesh, P()), *batch)
    assert compute_relative_error(np.asarray(actual), expected) < 1e-4


def check_sharded_batch(mesh, max_block_bytes):
    optimizer, rows, targets = tonga_optax.batch_tonga(damping=0.5), INPUTS[0], sample_normal(16)
    update = functools.partial(optimizer.update, residual_fn=lambda p, e: e[0] @ p - e[1])
    update_fn = jax.jit(lambda p, batch: update(p, optimizer.init(p), p, batch=batch)[0])
    batch = [shard_array(array, mesh, P("x")) for array in (rows, targets)]
    with mock.patch.object(linearize, "MAX_BLOCK_BYTES", max_block_bytes):
        actual = update_fn(shard_array(0 * rows[0], mesh, P()), batch)
    expected = rows.T @ np.linalg.solve(rows @ rows.T + 0.5 * np.eye(16), targets)
    assert compute_relative_error(np.asarray(actual), expected) < 1e-4


def check_on_devices(auto_mesh, explicit_mesh):
    for name, optimizer in OPTIMIZERS.items():
        check_optimizer(name, auto_mesh, (auto_mesh, P(None, "x")), (explicit_mesh, P("x", None)))
        check_linen_boxes(optimizer, auto_mesh)
    check_sharded_rows(INPUTS[0], explicit_mesh)  # underdetermined
    check_sharded_rows(INPUTS[0, :, :8], auto_mesh)
    check_sharded_batch(auto_mesh, linearize.MAX_BLOCK_BYTES)
    check_sharded_batch(explicit_mesh, 1500)  # in blocks of 4 rows


def check_across_processes(auto_mesh, explicit_mesh):
    check_optimizer("tied_tonga", auto_mesh, (explicit_mesh, P(None, "x")))
