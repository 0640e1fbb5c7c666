"""The benchmarked optimizers, with the hyperparameters that are tuned for each."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

import tonga_optax
from experiments.benchmarks.soap import scale_by_soap
from experiments.training import Hyperparameters, OptimizerFactory, add_schedule

type SearchGrids = dict[str, tuple[float, ...]]


class OptimizerConfig(NamedTuple):
    create_optimizer: OptimizerFactory  # (learning_rate, step_count, **other hyperparameters)
    initial_hyperparameters: Hyperparameters  # where the search starts
    search_grids: SearchGrids = {}  # for the hyperparameters other than the learning rate


def _create_nesterov(schedule: optax.Schedule, momentum: Any, weight_decay: Any) -> Any:
    sgd = optax.sgd(schedule, momentum, nesterov=True)
    return optax.chain(optax.add_decayed_weights(weight_decay), sgd)


def _create_adamw(schedule: optax.Schedule, momentum: Any, b2: Any, weight_decay: Any) -> Any:
    return optax.adamw(schedule, momentum, b2, weight_decay=weight_decay)


def _create_soap(schedule: optax.Schedule, momentum: Any, b2: Any, weight_decay: Any) -> Any:
    return optax.chain(
        scale_by_soap(momentum, b2, _count_output_axes),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(schedule),
    )


def _create_muon(
    schedule: optax.Schedule, momentum: Any, adam_ratio: Any, weight_decay: Any
) -> optax.GradientTransformation:
    """`adam_ratio` scales the learning rate of the leaves that Muon leaves to Adam."""

    def create_for(params: Any) -> optax.GradientTransformation:
        return optax.contrib.muon(
            schedule,
            beta=momentum,
            weight_decay=weight_decay,
            consistent_rms=0.2,
            adam_learning_rate=lambda step: adam_ratio * schedule(step),
            adam_weight_decay=weight_decay,
            muon_weight_dimension_numbers=select_hidden_matrices(params),
        )

    return optax.GradientTransformation(
        lambda params: create_for(params).init(params),
        lambda grads, state, params=None: create_for(params).update(grads, state, params),
    )


def select_hidden_matrices(params: Any) -> Callable[[Any], Any]:
    """Returns Muon's dimension numbers for every kernel except that of the last `Dense_` layer."""
    layer_indices = re.findall(r"Dense_(\d+)", str(jax.tree.structure(params)))
    output_layer = f"['params']['Dense_{max(map(int, layer_indices), default='')}']"

    def get_dimension_numbers(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path)
        if "kernel" not in name or name.startswith(output_layer):
            return None
        axes, split = tuple(range(leaf.ndim)), -_count_output_axes(path)
        return optax.contrib.MuonDimensionNumbers(axes[:split], axes[split:])

    return functools.partial(jax.tree.map_with_path, get_dimension_numbers)


def _count_output_axes(path: Any) -> int:
    return 2 if re.search("Attention.*(query|key|value)", jax.tree_util.keystr(path)) else 1


MOMENTUM_GRID: SearchGrids = {"momentum": (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)}
B2_GRID: SearchGrids = {"b2": (0.9, 0.95, 0.99, 0.999)}
WEIGHT_DECAY_GRID: SearchGrids = {"weight_decay": (1e-4, 0.1)}
BASELINES = {
    "Nesterov": OptimizerConfig(
        add_schedule(_create_nesterov),
        {"learning_rate": 0.096, "momentum": 0.9, "weight_decay": 0.0},
        MOMENTUM_GRID | {"weight_decay": (0.0, 1e-4)},
    ),
    "AdamW": OptimizerConfig(
        add_schedule(_create_adamw),
        {"learning_rate": 6e-3, "momentum": 0.9, "b2": 0.99, "weight_decay": 1e-4},
        MOMENTUM_GRID | B2_GRID | WEIGHT_DECAY_GRID,
    ),
    "Muon": OptimizerConfig(
        add_schedule(_create_muon),
        {"learning_rate": 12e-3, "momentum": 0.9, "adam_ratio": 1.0, "weight_decay": 1e-4},
        MOMENTUM_GRID | {"adam_ratio": (0.1, 0.3, 1.0, 3.0, 10.0)} | WEIGHT_DECAY_GRID,
    ),
    "SOAP": OptimizerConfig(
        add_schedule(_create_soap),
        {"learning_rate": 6e-3, "momentum": 0.9, "b2": 0.99, "weight_decay": 1e-4},
        MOMENTUM_GRID | B2_GRID | WEIGHT_DECAY_GRID,
    ),
}
TONGA_CONFIGS = {
    "tied_tonga": OptimizerConfig(add_schedule(tonga_optax.tied_tonga), {"learning_rate": 0.01}),
    "tied_tonga(rank=16, refresh_every=4)": OptimizerConfig(
        add_schedule(tonga_optax.tied_tonga, rank=16, refresh_every=4), {"learning_rate": 0.01}
    ),
}
