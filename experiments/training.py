"""The definition of a learning task, and the jitted training loop that every optimizer uses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tonga_optax

type Batch = tuple[jax.Array, jax.Array]  # inputs, targets
type Hyperparameters = dict[str, float]
type OptimizerFactory = Callable[..., optax.GradientTransformation]

WARMUP_FRACTION = 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A model, its data and its loss.

    Attributes:
      model: An object with the `init` and `apply` methods of a Flax module.
      loss_fn: Maps outputs and targets to unreduced losses.
      steps_per_call: The number of training steps in one call of the compiled loop.
    """

    model: Any
    train: Batch
    validation: Batch
    batch_size: int
    loss_fn: Callable[..., Any] = optax.softmax_cross_entropy_with_integer_labels
    steps_per_call: int = 256

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train[0]) // self.batch_size

    def init_params(self, seed: int) -> optax.Params:
        return self._jitted_init(jax.random.key(seed), self.train[0][:1])

    def compute_loss(self, params: optax.Params, batch: Batch) -> jax.Array:
        return self.loss_fn(self.model.apply(params, batch[0]), batch[1]).mean()

    def compute_update_inputs(
        self, params: optax.Params, batch: Batch
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the first argument of the optimizer's `update`, and its keyword arguments."""
        return jax.grad(self.compute_loss)(params, batch), {}

    def compute_validation_loss(self, params: optax.Params) -> float:
        return float(self._jitted_loss(params, self.validation))

    def sample_batch_indices(self, step_count: int, seed: int) -> np.ndarray:
        """Returns training sample indices (step_count, batch_size), reshuffled for each epoch."""
        rng, n_samples = np.random.default_rng(seed), len(self.train[0])
        index_count = step_count * self.batch_size
        epochs = [rng.permutation(n_samples) for _ in range(math.ceil(index_count / n_samples))]
        return np.concatenate(epochs)[:index_count].reshape(step_count, -1).astype(np.int32)

    @functools.cached_property
    def _jitted_init(self) -> Callable[..., optax.Params]:
        return jax.jit(self.model.init)

    @functools.cached_property
    def _jitted_loss(self) -> Callable[..., jax.Array]:
        return jax.jit(self.compute_loss)


class TrainState(NamedTuple):
    params: optax.Params
    optimizer_state: optax.OptState


class Trainer:
    """Trains `task` with `create_optimizer(**hyperparameters)`.

    The hyperparameters are traced, so new values do not cause a recompilation.
    """

    def __init__(self, task: Task, create_optimizer: OptimizerFactory) -> None:
        def init_optimizer(params: optax.Params, hyperparameters: Any) -> optax.OptState:
            return create_optimizer(**hyperparameters).init(params)

        def run_loop(
            state: TrainState, hyperparameters: Any, data: Batch, indices: Any, step_count: int
        ) -> TrainState:
            def run_step(step: Any, state: TrainState) -> TrainState:
                batch = (data[0][indices[step]], data[1][indices[step]])
                grads, extra_args = task.compute_update_inputs(state.params, batch)
                updates, optimizer_state = create_optimizer(**hyperparameters).update(
                    grads, state.optimizer_state, state.params, **extra_args
                )
                return TrainState(optax.apply_updates(state.params, updates), optimizer_state)

            if len(indices) == 1:
                return run_step(0, state)
            return jax.lax.fori_loop(0, step_count, run_step, state)

        self.task = task
        self._init_optimizer = jax.jit(init_optimizer)
        self._run_loop = jax.jit(run_loop, donate_argnums=0)

    def init_state(self, hyperparameters: Hyperparameters, seed: int) -> TrainState:
        params = self.task.init_params(seed)
        state = TrainState(params, self._init_optimizer(params, hyperparameters))
        return jax.block_until_ready(state)

    def run_steps(
        self, state: TrainState, hyperparameters: Hyperparameters, batch_indices: np.ndarray
    ) -> TrainState:
        """Takes one step for each row of `batch_indices`. Donates the buffers of `state`."""
        chunk_size, hyperparameters = self.task.steps_per_call, jax.device_put(hyperparameters)
        for offset in range(0, len(batch_indices), chunk_size):
            chunk = batch_indices[offset : offset + chunk_size]
            padded_chunk = np.resize(chunk, (chunk_size, chunk.shape[1]))
            state = self._run_loop(
                state, hyperparameters, self.task.train, padded_chunk, len(chunk)
            )
        return jax.block_until_ready(state)

    def train_params(
        self, hyperparameters: Hyperparameters, step_count: int, seed: int = 0
    ) -> optax.Params:
        """Returns the parameters after a complete run from a new initialization."""
        state = self.init_state(hyperparameters, seed)
        batch_indices = self.task.sample_batch_indices(step_count, seed)
        return self.run_steps(state, hyperparameters, batch_indices).params


def create_schedule(peak_value: float, step_count: float) -> optax.Schedule:
    """Returns a linear warmup followed by a linear decay to 0. Both arguments may be traced."""
    warmup_steps, decay_steps = WARMUP_FRACTION * step_count, (1 - WARMUP_FRACTION) * step_count
    return lambda step: (
        peak_value * jnp.minimum((step + 1) / warmup_steps, (step_count - step) / decay_steps)
    )


def add_schedule(create_optimizer: OptimizerFactory, **fixed_options: Any) -> OptimizerFactory:
    """Wraps a factory to take `learning_rate` and `step_count` in place of a schedule."""

    def create_scheduled_optimizer(
        learning_rate: float, step_count: float, **options: Any
    ) -> optax.GradientTransformation:
        schedule = create_schedule(learning_rate, step_count)
        return create_optimizer(schedule, **fixed_options, **options)

    return create_scheduled_optimizer


def create_paper_tonga(
    learning_rate: optax.ScalarOrSchedule, damping: float = 0.1, **options: Any
) -> optax.GradientTransformation:
    """Returns the paper's block-diagonal TONGA: each block is one unit's weights and bias."""
    precondition = tonga_optax.join_biases(tonga_optax.scale_by_tonga(damping=damping, **options))
    return optax.chain(precondition, optax.scale_by_learning_rate(learning_rate))


def split_validation(x: np.ndarray, y: np.ndarray, validation_size: int) -> tuple[Batch, Batch]:
    """Returns the training split, and the last `validation_size` samples, on the device."""
    end = len(x) - validation_size
    return jax.device_put(((x[:end], y[:end]), (x[end:], y[end:])))
