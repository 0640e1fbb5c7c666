"""Compares the excess loss of `tied_tonga` and AdamW on easy problems, at AdamW's learning rate.

The excess loss is the final loss minus the known minimum. AdamW's learning rate is the best of a
grid, and `tied_tonga` gets the same one, with its defaults otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import tqdm

import tonga_optax
from experiments import _cli
from experiments.training import create_schedule

LEARNING_RATES = (1e-3, 3e-3, 1e-2)
SEEDS = (0, 1, 2)
STEP_COUNT = 1000
BATCH_SIZE = 64
SOLVED_FRACTION = 1e-6  # of the initial excess loss; lower values count as equal


class Problem(NamedTuple):
    initial_params: Any
    estimate_loss: Callable[[Any, jax.Array], jax.Array]  # of the parameters and a random key
    compute_excess_loss: Callable[[Any], jax.Array]


def _sample_matrices(count: int, shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32) / shape[0] ** 0.5


def _make_root_covariance(size: int, condition_number: float) -> np.ndarray:
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(size, size)))[0]
    return (rotation * np.geomspace(1, condition_number**-0.5, size) @ rotation.T).astype("f")


def _sample_held_out_inputs(n_features: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((2000, n_features), np.float32)


def _sample_softmax_batch(key: jax.Array, kernel: Any) -> tuple[jax.Array, jax.Array]:
    """Returns normal inputs x (batch, n_features), and classes drawn from softmax(x @ kernel)."""
    input_key, class_key = jax.random.split(key)
    x = jax.random.normal(input_key, (BATCH_SIZE, len(kernel)))
    return x, jax.random.categorical(class_key, x @ kernel)


def make_regression(shape: tuple[int, int], condition_number: float, noise: float) -> Problem:
    target, kernel = _sample_matrices(2, shape)
    root = _make_root_covariance(shape[0], condition_number)

    def estimate_loss(kernel: jax.Array, key: jax.Array) -> jax.Array:
        x, errors = jnp.split(jax.random.normal(key, (BATCH_SIZE, sum(shape))), shape[:1], axis=1)
        return jnp.square(x @ root @ (kernel - target) - noise * errors).mean()

    return Problem(kernel, estimate_loss, lambda k: jnp.square(root @ (k - target)).sum(0).mean())


def make_logistic_regression(shape: tuple[int, int]) -> Problem:
    target, kernel = _sample_matrices(2, shape)
    held_out = _sample_held_out_inputs(shape[0])

    def estimate_loss(kernel: jax.Array, key: jax.Array) -> jax.Array:
        x, labels = _sample_softmax_batch(key, target)
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels).mean()

    def compute_excess_loss(kernel: jax.Array) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(held_out @ kernel)
        return optax.kl_divergence(log_probabilities, jax.nn.softmax(held_out @ target)).mean()

    return Problem(kernel, estimate_loss, compute_excess_loss)


def make_factorization(size: int, rank: int) -> Problem:
    left, right, *params = _sample_matrices(4, (size, rank))

    def compute_squared_errors(params: Any) -> jax.Array:
        return jnp.square(params[0] @ params[1].T - left @ right.T)

    def estimate_loss(params: Any, key: jax.Array) -> jax.Array:
        is_observed = jax.random.bernoulli(key, 0.25, (size, size))
        return (compute_squared_errors(params) * is_observed).mean()

    return Problem(params, estimate_loss, lambda params: compute_squared_errors(params).mean())


def make_variational_fit(size: int) -> Problem:
    """Fits a full-covariance Gaussian to another by the reparameterized KL divergence."""
    whitening = np.linalg.inv(_make_root_covariance(size, 10))
    mean = _sample_matrices(1, (size, 1))[0, :, 0]
    params = {"mean": 0 * mean, "factor": np.eye(size, dtype=np.float32)}

    def compute_log_determinant(params: Any) -> jax.Array:
        return jnp.log(abs(params["factor"].diagonal())).sum() + np.linalg.slogdet(whitening)[1]

    def estimate_loss(params: Any, key: jax.Array) -> jax.Array:
        offsets = jax.random.normal(key, (BATCH_SIZE, size)) @ jnp.tril(params["factor"])
        energy = jnp.square((params["mean"] + offsets - mean) @ whitening).sum(1).mean() / 2
        return energy - compute_log_determinant(params)

    def compute_excess_loss(params: Any) -> jax.Array:
        moments = jnp.vstack([jnp.tril(params["factor"]), params["mean"] - mean]) @ whitening
        return (jnp.square(moments).sum() - size) / 2 - compute_log_determinant(params)

    return Problem(params, estimate_loss, compute_excess_loss)


def make_policy_gradient(shape: tuple[int, int]) -> Problem:
    """REINFORCE on a contextual bandit with linear rewards. The excess loss is the regret."""
    target, kernel = _sample_matrices(2, shape)
    held_out = _sample_held_out_inputs(shape[0])

    def estimate_loss(kernel: jax.Array, key: jax.Array) -> jax.Array:
        x, action_indices = _sample_softmax_batch(key, kernel)
        actions = jax.nn.one_hot(action_indices, shape[1])
        rewards = (actions * (x @ target)).sum(1)
        log_likelihoods = (actions * jax.nn.log_softmax(x @ kernel)).sum(1)
        return -((rewards - rewards.mean()) * log_likelihoods).mean()

    def compute_excess_loss(kernel: jax.Array) -> jax.Array:
        rewards = held_out @ target
        return (rewards.max(1) - (jax.nn.softmax(held_out @ kernel) * rewards).sum(1)).mean()

    return Problem(kernel, estimate_loss, compute_excess_loss)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    f"regression {shape[0]}x{shape[1]}, condition {condition_number}, noise {noise}": (
        functools.partial(make_regression, shape, condition_number, noise)
    )
    for shape, condition_number, noise in [
        ((64, 64), 1, 0),
        ((64, 64), 100, 0.1),
        ((16, 16), 1, 0),
        ((128, 4), 1, 0),
        ((8, 100), 100, 0),
        ((32, 32), 10_000, 0),
        ((100, 20), 1, 0.5),
    ]
} | {
    "logistic regression": functools.partial(make_logistic_regression, (32, 10)),
    "matrix factorization": functools.partial(make_factorization, 48, 6),
    "variational fit": functools.partial(make_variational_fit, 16),
    "policy gradient": functools.partial(make_policy_gradient, (16, 4)),
}


def compile_training(problem: Problem, factory: Any, step_count: int) -> Callable[..., jax.Array]:
    """Returns a function from (learning rate, whether it decays, seed) to the excess loss."""

    def train_params(learning_rate: float, has_decay: bool, seed: int) -> jax.Array:
        schedule, params = create_schedule(learning_rate, step_count), problem.initial_params
        optimizer = factory(lambda step: jnp.where(has_decay, schedule(step), learning_rate))

        def take_step(carry: Any, key: jax.Array) -> Any:
            params, state = carry
            grads = jax.grad(problem.estimate_loss)(params, key)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        keys = jax.random.split(jax.random.key(seed), step_count)
        (final_params, _), _ = jax.lax.scan(take_step, (params, optimizer.init(params)), keys)
        floor = SOLVED_FRACTION * problem.compute_excess_loss(params)
        return jnp.maximum(problem.compute_excess_loss(final_params), floor)

    return jax.jit(train_params)


def compare_optimizers(name: str, step_count: int) -> list[_cli.TableRow]:
    baseline, candidate = (
        compile_training(PROBLEMS[name](), factory, step_count)
        for factory in (optax.adamw, tonga_optax.tied_tonga)
    )
    rows = []
    for has_decay in (True, False):
        learning_rate = min(LEARNING_RATES, key=lambda rate: float(baseline(rate, has_decay, 0)))
        baseline_loss, loss = (
            np.median([train(learning_rate, has_decay, seed) for seed in SEEDS])
            for train in (baseline, candidate)
        )
        rows.append(
            {
                "problem": name,
                "schedule": "decay" if has_decay else "constant",
                "learning rate": f"{learning_rate:g}",
                "AdamW": f"{baseline_loss:.2g}",
                "tied_tonga": f"{loss:.2g}",
                "ratio": f"{loss / baseline_loss:.2g}",
            }
        )
    return rows


def main(argv: list[str] | None = None) -> None:
    args = _cli.create_parser(__doc__).parse_args(argv)
    names, step_count = (["policy gradient"], 20) if args.quick else (list(PROBLEMS), STEP_COUNT)
    rows = [r for name in tqdm(names, disable=None) for r in compare_optimizers(name, step_count)]
    _cli.report_table(args, "easy_problems", rows)


if __name__ == "__main__":
    main()
