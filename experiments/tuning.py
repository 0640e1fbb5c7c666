"""The local hyperparameter search that every experiment uses."""

import math
from collections.abc import Callable, Sequence

from experiments.training import Hyperparameters

type LossFn = Callable[[Hyperparameters], float]
type StepFactors = dict[str, float]  # one step of a geometric grid, by hyperparameter


def select_best_neighbor(
    loss_fn: LossFn, center: Hyperparameters, factors: StepFactors
) -> Hyperparameters:
    """Returns the best of `center`, `center` divided by `factors`, and multiplied by them."""
    candidates = [
        center | {name: center[name] * factor**power for name, factor in factors.items()}
        for power in (0, -1, 1)
    ]
    losses = [loss if math.isfinite(loss) else math.inf for loss in map(loss_fn, candidates)]
    return candidates[losses.index(min(losses))]


def search_grid(
    loss_fn: LossFn, hyperparameters: Hyperparameters, name: str, values: Sequence[float]
) -> Hyperparameters:
    """Moves `name` to lower `values` while the loss decreases, or else to higher ones."""
    for direction in (-1, 1):
        index = initial_index = values.index(hyperparameters[name])
        while 0 <= index + direction < len(values):
            candidate = hyperparameters | {name: values[index + direction]}
            if not loss_fn(candidate) < loss_fn(hyperparameters):
                break
            hyperparameters, index = candidate, index + direction
        if index != initial_index:
            break
    return hyperparameters


def search_geometric_grid(
    loss_fn: LossFn, hyperparameters: Hyperparameters, *steps: StepFactors
) -> Hyperparameters:
    """Repeats each of `steps` while the loss decreases, so the optimum is inside the grid."""
    losses: dict[str, float] = {}

    def get_cached_loss(candidate: Hyperparameters) -> float:
        key = " ".join(f"{value:.6g}" for value in candidate.values())
        if key not in losses:
            losses[key] = loss_fn(candidate)
        return losses[key]

    for factors in steps:
        previous = None
        while hyperparameters != previous:
            previous = hyperparameters
            hyperparameters = select_best_neighbor(get_cached_loss, previous, factors)
    return hyperparameters


def format_hyperparameters(hyperparameters: Hyperparameters) -> str:
    return " ".join(f"{name}={value:.4g}" for name, value in hyperparameters.items())
