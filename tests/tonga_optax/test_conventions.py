"""Optax's and JAX's conventions: pytrees, dtypes, derivatives, hyperparameters and lowering."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

from tests.support import is_all_finite, run_optimizer, sample_normal
from tests.tonga_optax.factories import (
    ALIASES,
    FACTORIES,
    SHAPE,
    parametrize_aliases,
    parametrize_all,
)
from tonga_optax import scale_by_tonga, shrink_by_tonga

MATRIX = np.ones(SHAPE, np.float32)


@parametrize_all
def test_unusual_leaves_keep_their_shapes_and_dtypes(name):
    """With x64 enabled, where an unintended promotion of a float32 value would show."""
    params = {"scalar": np.float32(1), "empty": np.ones((0, 3), "f"), "none": None, "no_leaves": {}}
    params |= {t: np.ones((4, 3), t) for t in ("bfloat16", "float16", "complex64", "float64")}
    optimizer = FACTORIES[name]()
    with jax.enable_x64(True):
        state = jax.eval_shape(optimizer.init, params)
        outputs = jax.eval_shape(optimizer.update, params, state, params)
        assert jax.tree.map(jax.typeof, outputs) == jax.tree.map(jax.typeof, (params, state))
    for path, array in jax.tree.leaves_with_path(state):
        is_float64 = "float64" in jax.tree_util.keystr(path)
        allowed_dtypes = ["float64"] if is_float64 else ["int32", "float32", "complex64"]
        assert array.dtype.name in allowed_dtypes


@parametrize_all
def test_half_precision_leaves_and_hyperparameters_give_finite_updates(name):
    """`inject_hyperparams` rounds a decay of 0.999 to 1 in bfloat16."""
    gradients = {"matrix": sample_normal(9, 4, 3).astype(jnp.bfloat16)}
    gradients |= {"scalar": 100 * sample_normal(9, dtype=np.float16), "empty": np.ones((9, 0), "e")}
    factory = FACTORIES[name]
    static_args = factory.keywords.keys() & {"refresh_every"}
    inject = optax.inject_hyperparams(factory.func, static_args, hyperparam_dtype=jnp.bfloat16)
    optimizer = inject(*factory.args, **factory.keywords, decay=0.999)
    assert is_all_finite(run_optimizer(optimizer, gradients))


@parametrize_all
def test_empty_pytree_gives_empty_updates(name):
    optimizer = FACTORIES[name]()
    assert jax.eval_shape(lambda: optimizer.update({}, optimizer.init({}), {}))[0] == {}


@parametrize_all
def test_integer_leaf_is_named(name):
    optimizer, params = FACTORIES[name](), {"w": MATRIX, "positions": np.arange(3)}
    with pytest.raises(TypeError, match="positions"):
        jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), params)


@parametrize_all
def test_update_promotes_no_rank_and_state_has_count(name):
    params = {"w": np.ones((2, 40, 30)), "thin": np.ones((3, 2)), "b": np.ones(30)}
    optimizer = FACTORIES[name]()
    with jax.numpy_rank_promotion("raise"):
        _, state = jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), params)
    assert optax.tree.get(state, "count").dtype == jnp.int32


@pytest.mark.parametrize("factory", [ALIASES["tied_tonga"], shrink_by_tonga, scale_by_tonga])
def test_derivative_through_steps_and_refreshes_matches_finite_difference(factory):
    """Together these have every stage. The difference is accurate only in float64 throughout."""
    optimizer = factory(rank=2, refresh_every=2)
    gradients, tangent = (sample_normal(5, 20, 4, seed=seed, dtype=float) for seed in (0, 1))

    def compute_progress(t):
        state, inputs = optimizer.init(gradients[0]), gradients + t * tangent
        _, updates = jax.lax.scan(lambda s, g: optimizer.update(g, s, g)[::-1], state, inputs)
        return jnp.vdot(updates, gradients)

    with jax.enable_x64(True):
        evaluate = jax.jit(jax.value_and_grad(compute_progress))  # transposes the forward mode
        (below, _), (_, actual), (above, _) = (
            jax.device_get(evaluate(t)) for t in (-1e-6, 0.0, 1e-6)
        )
    assert actual == pytest.approx((above - below) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("name", ["tonga", "tied_tonga", "scale_by_tonga", "scale_by_tied_tonga"])
def test_injected_static_argument_is_named(name):
    factory, args = FACTORIES[name].func, FACTORIES[name].args
    for static in ({"rank": 2}, {"block_axes": 0}):
        with pytest.raises(ValueError, match="static_args"):
            optax.inject_hyperparams(factory)(*args, **static).init(MATRIX)
    optimizer = optax.inject_hyperparams(factory, static_args="rank")(*args, rank=2)
    assert "rank" not in jax.eval_shape(optimizer.init, MATRIX).hyperparams


@parametrize_all
def test_tree_map_params_reaches_every_array_but_counters(name):
    optimizer = FACTORIES[name](block_axes=lambda _: {"w": 1, "b": ()})
    state = jax.eval_shape(optimizer.init, {"w": MATRIX, "b": MATRIX[0]})
    labeled = optax.tree.map_params(optimizer, lambda _, label: label, state, {"w": "w", "b": "b"})
    labels = {x if isinstance(x, str) else x.dtype.name for x in jax.tree.leaves(labeled)}
    assert labels == {"w", "b", "int32"}


@parametrize_aliases
def test_weight_decay_mask_schedule_and_extra_arguments_match_adamw(name):
    params = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}

    def compute_update(factory):
        schedule = optax.linear_schedule(0.1, 0, 10)
        optimizer = factory(schedule, weight_decay=0.5, mask={"a": True, "b": False})
        gradients = optax.tree.zeros_like(params)
        return optimizer.update(gradients, optimizer.init(params), params, value=1.0)[0]

    updates = jax.jit(lambda: [compute_update(f) for f in (ALIASES[name].func, optax.adamw)])()
    jax.tree.map(np.testing.assert_allclose, *updates)


@parametrize_all
@pytest.mark.parametrize(
    ("argument", "value"),
    [("rank", 0), ("rank", 2.5), ("refresh_every", 0), ("decay", 0.0), ("decay", 1.5),
     ("decay", np.nan), ("relative_damping", -1.0), ("momentum", 1.0)],
)  # fmt: skip
def test_invalid_hyperparameter_is_named_with_its_value(name, argument, value):
    with pytest.raises(ValueError, match=f"{argument} must be .*, got {value}"):
        FACTORIES[name](**{argument: value})


def test_negative_damping_is_named():
    with pytest.raises(ValueError, match="damping"):
        scale_by_tonga(damping=-1.0)


@parametrize_all
@pytest.mark.parametrize("axes", [2, (0, -2), "last"])
def test_invalid_block_axes_name_the_leaf(name, axes):
    with pytest.raises(ValueError, match=r"block_axes.*\['layer'\]"):
        jax.eval_shape(FACTORIES[name](block_axes=axes).init, {"layer": MATRIX})


@parametrize_all
def test_lowers_for_accelerators_at_full_precision(name):
    optimizer = FACTORIES[name]()
    lower = export.export(jax.jit(optimizer.update), platforms=["cuda", "tpu"])
    text = lower(MATRIX, jax.eval_shape(optimizer.init, MATRIX), MATRIX).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
