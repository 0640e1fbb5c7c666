"""`tonga` and `tied_tonga` on skewed, sparse and badly scaled problems, and their stages."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

from experiments.benchmarks.easy_problems import compile_training, make_regression
from tests.support import compute_relative_error, run_optimizer, sample_normal
from tonga_optax import tied_tonga, tonga

parametrize_aliases = pytest.mark.parametrize("factory", [tonga, tied_tonga])


def train_params(factory, learning_rate, compute_loss, params, sample_count, step_count):
    """Returns the final parameters, and the largest update of a weight over the learning rate."""
    optimizer = factory(optax.warmup_cosine_decay_schedule(0, learning_rate, 50, step_count))

    def take_step(carry, indices):
        params, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(params, indices), state, params)
        max_update = jnp.stack([abs(u).max() for u in jax.tree.leaves(updates)]).max()
        return (optax.apply_updates(params, updates), state), max_update

    batches = np.random.default_rng(0).integers(sample_count, size=(step_count, 32))
    (params, _), max_updates = jax.lax.scan(take_step, (params, optimizer.init(params)), batches)
    return params, max_updates.max() / learning_rate


@functools.partial(jax.jit, static_argnums=0)
def fit_network(factory, x, y, bias, is_classifier):
    """Returns the mean prediction over the mean target, and the loss."""
    params = {"in": sample_normal(8, 24) / 3, "out": jnp.zeros((24, 1)), "b": jnp.full(1, bias)}

    def compute_outputs(params, indices):
        return (jnp.tanh(x[indices] @ params["in"]) @ params["out"] + params["b"])[:, 0]

    def compute_loss(params, indices):
        pair = compute_outputs(params, indices), y[indices]
        cross_entropy = optax.sigmoid_binary_cross_entropy(*pair)
        return jnp.where(is_classifier, cross_entropy, optax.l2_loss(*pair)).mean()

    params, _ = train_params(factory, 3e-3, compute_loss, params, len(x), 8000)
    outputs = compute_outputs(params, np.s_[:])
    predictions = jnp.where(is_classifier, jax.nn.sigmoid(outputs), outputs)
    return predictions.mean() / y.mean(), compute_loss(params, np.s_[:])


@functools.cache
def fit_skewed_targets(factory, is_classifier):
    x, frequency = sample_normal(50_000, 8), 0.002 if is_classifier else 0.005
    y = np.random.default_rng(1).random(len(x)) < frequency * np.exp(0.7 * x[:, 0] - 0.25)
    y = np.float32(y) * (1 if is_classifier else 100)
    bias = np.float32(np.log(frequency) if is_classifier else 0)  # else AdamW would not converge
    return jax.device_get(fit_network(factory, x, y, bias, is_classifier))


@parametrize_aliases
@pytest.mark.parametrize("is_classifier", [True, False], ids=["rare labels", "rare amounts"])
def test_skewed_targets_are_fitted_as_by_adamw(factory, is_classifier):
    calibration, loss = fit_skewed_targets(factory, is_classifier)
    assert 0.8 < calibration < 1.25
    assert loss < 1.02 * fit_skewed_targets(optax.adamw, is_classifier)[1]


@functools.cache
def fit_embedding_table(factory):
    """Returns the validation loss, and the largest update over the learning rate."""
    row_count = 4000
    frequencies = np.arange(1, row_count + 1) ** -0.9
    pairs = np.random.default_rng(0).choice(
        row_count, (45_000, 2), p=frequencies / frequencies.sum()
    )
    targets = (0.7 * sample_normal(row_count, 3, seed=1))[pairs].prod(1).sum(1)

    @jax.jit
    def fit_table(table, pairs, targets):
        def compute_loss(table, indices):
            return jnp.square(table[pairs[indices]].prod(1).sum(1) - targets[indices]).mean()

        table, max_update = train_params(factory, 0.02, compute_loss, table, 40_000, 1500)
        return compute_loss(table, np.s_[40_000:]), max_update

    return jax.device_get(fit_table(0.1 * sample_normal(row_count, 6), pairs, targets))


@pytest.mark.optimized
@parametrize_aliases
def test_rarely_updated_rows_take_steps_like_adamw(factory):
    loss, max_update = fit_embedding_table(factory)
    assert max_update < 10
    assert loss < 1.05 * fit_embedding_table(optax.adamw)[0]


@parametrize_aliases
def test_minimizes_real_and_complex_ill_conditioned_quadratics_and_rosenbrock(factory):
    targets = [sample_normal(24, 6, dtype=dtype) for dtype in (np.float32, np.complex64)]
    optimizer = factory(optax.linear_schedule(0.03, 0, 3000))

    def compute_loss(params):
        matrices, (a, b) = params
        errors = sum(abs(w - target) ** 2 for w, target in zip(matrices, targets, strict=True))
        return (
            (np.logspace(-2, 2, 24)[:, None] * errors).sum() + (1 - a) ** 2 + 100 * (b - a**2) ** 2
        )

    def take_step(_, carry):
        params, state = carry
        gradients = optax.tree.conj(jax.grad(compute_loss)(params))
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    minimize = jax.jit(lambda p: jax.lax.fori_loop(0, 3000, take_step, (p, optimizer.init(p)))[0])
    matrices, vector = minimize(([0 * target for target in targets], np.zeros(2, np.float32)))
    np.testing.assert_allclose(matrices, targets, atol=0.03)
    np.testing.assert_allclose(vector, 1, atol=0.03)


@pytest.mark.parametrize(
    ("shape", "condition_number", "learning_rate"), [((128, 4), 1, 3e-3), ((32, 32), 1e4, 1e-2)]
)
def test_linear_regression_ends_within_3_times_adamws_loss(shape, condition_number, learning_rate):
    problem = make_regression(shape, condition_number, noise=0)
    loss, adamw_loss = (
        float(compile_training(problem, factory, 1000)(learning_rate, True, 0))
        for factory in (tied_tonga, optax.adamw)
    )
    assert loss < 3 * adamw_loss


def test_documented_chain_is_the_same_program_as_tied_tonga():
    page = (Path(__file__).parents[2] / "docs/optimizers.md").read_text(encoding="utf-8")
    namespace, params = {}, {"kernel": sample_normal(70, 80), "bias": sample_normal(80)}
    exec(re.search(r"```python\n([^`]*explicit_chain = [^`]*)```", page)[1], namespace)
    actual, expected = (
        jax.jit(lambda g, p, tx=tx: tx.update(g, tx.init(p), p)).lower(params, params).as_text()
        for tx in (namespace["explicit_chain"], tied_tonga(3e-3))
    )
    assert actual == expected


def test_mu_dtype_sets_momentum_dtype():
    gradients = sample_normal(30, 12, 6)
    actual, state = run_optimizer(tied_tonga(1.0, mu_dtype="bfloat16"), gradients)
    assert optax.tree.get(state, "MomentumState").momentum.dtype == jnp.bfloat16
    assert compute_relative_error(actual, run_optimizer(tied_tonga(1.0), gradients)[0]) < 0.05


def test_gpu_update_has_no_control_flow_and_compiles_each_shape_once():
    def lower_update(layer_count):
        optimizer, params = tied_tonga(1.0), [(sample_normal(8, 6), sample_normal(6))] * layer_count
        arguments = (params, jax.eval_shape(optimizer.init, params), params)
        update = jax.jit(optimizer.update)
        jaxpr = str(update.trace(*arguments).jaxpr)
        assert jaxpr.count(" cond[") == jaxpr.count("branches_platforms=")  # resolved by lowering
        return export.export(update, platforms=["cuda"])(*arguments).mlir_module()

    shallow, deep = lower_update(2), lower_update(5)
    assert "stablehlo.while" not in deep
    assert shallow.count("dot_general") == deep.count("dot_general") > 0
