"""Times the compilation and the update of each optimizer on the parameters of GPT-2 small."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import tonga_optax
from experiments import _cli
from experiments.benchmarks.optimizer_configs import BASELINES
from experiments.benchmarks.steps import time_optimizer

LEARNING_RATE = 1e-3
STEP_COUNT = 24  # a multiple of every refresh interval
GRADIENT_COUNT = 3


def _create_muon() -> optax.GradientTransformation:
    config = BASELINES["Muon"]
    return config.create_optimizer(step_count=1000, **config.initial_hyperparameters)


OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "AdamW": lambda: optax.adamw(LEARNING_RATE),
    "Muon": _create_muon,
    "tied_tonga": lambda: tonga_optax.tied_tonga(LEARNING_RATE),
    "tonga": lambda: tonga_optax.tonga(LEARNING_RATE),
}


def create_gpt2_tree(
    create_leaf: Callable[[tuple[int, ...]], Any],
    width: int = 768,
    depth: int = 12,
    vocabulary_size: int = 50_257,
    context_length: int = 1024,
) -> dict[str, Any]:
    """Returns GPT-2's parameter tree in Flax's layout, with `create_leaf(shape)` as its leaves."""

    def create_dense(n_inputs: int, n_outputs: int) -> dict[str, Any]:
        return {"kernel": create_leaf((n_inputs, n_outputs)), "bias": create_leaf((n_outputs,))}

    def create_norm() -> dict[str, Any]:
        return {"scale": create_leaf((width,)), "bias": create_leaf((width,))}

    blocks = {
        f"block_{index}": {
            "attention_norm": create_norm(),
            "attention_input": create_dense(width, 3 * width),
            "attention_output": create_dense(width, width),
            "mlp_norm": create_norm(),
            "mlp_input": create_dense(width, 4 * width),
            "mlp_output": create_dense(4 * width, width),
        }
        for index in range(depth)
    }
    return blocks | {
        "tokens": {"embedding": create_leaf((vocabulary_size, width))},
        "positions": {"embedding": create_leaf((context_length, width))},
        "output_norm": create_norm(),
    }


def measure_update(name: str, quick: bool) -> list[_cli.TableRow]:
    rng, sizes = np.random.default_rng(0), (8, 0, 16, 16) if quick else ()

    def sample_leaf(shape: tuple[int, ...]) -> jax.Array:
        return jax.device_put(rng.random(shape, np.float32) - 0.5)

    gradients = [create_gpt2_tree(sample_leaf, *sizes) for _ in range(GRADIENT_COUNT)]
    compile_seconds, step_seconds = time_optimizer(OPTIMIZERS[name](), gradients, STEP_COUNT)
    return [{"compilation, s": f"{compile_seconds:.3g}", "update, ms": f"{1e3 * step_seconds:.3g}"}]
