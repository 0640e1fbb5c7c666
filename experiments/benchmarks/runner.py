"""Tunes one optimizer on one task, and finds its shortest run that reaches a target loss."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable

from experiments import _cli, training, tuning
from experiments._timing import time_call
from experiments.benchmarks.optimizer_configs import OptimizerConfig
from experiments.training import Hyperparameters

SEEDS = (0, 1, 2)
BUDGET_RATIO = 2 ** (1 / 6)  # between the step counts of consecutive budget indices
MIN_LEARNING_RATE = 1e-9


@dataclasses.dataclass
class Runner:
    """Runs one optimizer on one task, and caches the validation losses.

    A budget index i selects a run of `step_budget / BUDGET_RATIO**i` steps, so a higher index is
    a shorter run.
    """

    config: OptimizerConfig
    task: training.Task
    step_budget: int
    cache: _cli.ResultCache

    @functools.cached_property
    def trainer(self) -> training.Trainer:
        return training.Trainer(self.task, self.config.create_optimizer)

    def get_step_count(self, budget_index: int) -> int:
        return max(round(self.step_budget / BUDGET_RATIO**budget_index), 1)

    def run_training(
        self, hyperparameters: Hyperparameters, step_count: int, seed: int = 0
    ) -> tuple[float, float]:
        """Returns the seconds of a complete run, and its validation loss (inf if it diverged)."""
        hyperparameters = hyperparameters | {"step_count": step_count}
        hyperparameters = {name: float(value) for name, value in hyperparameters.items()}
        state = self.trainer.init_state(hyperparameters, seed)
        indices = self.task.sample_batch_indices(step_count, seed)
        seconds, state = time_call(lambda: self.trainer.run_steps(state, hyperparameters, indices))
        loss = self.task.compute_validation_loss(state.params)
        return seconds, loss if math.isfinite(loss) else math.inf

    def measure_seconds(self, step_count: int) -> float:
        return self.run_training(self.config.initial_hyperparameters, step_count)[0]

    def get_loss(
        self, hyperparameters: Hyperparameters, budget_index: int = 0, seed: int = 0
    ) -> float:
        run = (hyperparameters, self.get_step_count(budget_index), seed)
        return self.cache.get_or_compute(run, lambda: self.run_training(*run)[1])

    def get_median_loss(self, hyperparameters: Hyperparameters, budget_index: int = 0) -> float:
        return statistics.median(self.get_loss(hyperparameters, budget_index, s) for s in SEEDS)

    def reaches_target(
        self, target_loss: float, hyperparameters: Hyperparameters, budget_index: int
    ) -> bool:
        """Tests the median loss. The third seed runs only if the first two disagree."""
        outcomes = (self.get_loss(hyperparameters, budget_index, s) <= target_loss for s in SEEDS)
        first, second = next(outcomes), next(outcomes)
        return first if first == second else next(outcomes)

    def tune_hyperparameters(
        self, hyperparameters: Hyperparameters, budget_index: int = 0, names: Iterable[str] = ()
    ) -> Hyperparameters:
        """Tunes the learning rate in factors of 2, then each of `names`, then the rate again."""
        loss_fn = functools.partial(self.get_loss, budget_index=budget_index)
        best = hyperparameters
        while loss_fn(best) == math.inf and best["learning_rate"] > MIN_LEARNING_RATE:
            best = best | {"learning_rate": best["learning_rate"] / 4}
        best = tuning.search_geometric_grid(loss_fn, best, {"learning_rate": 2})
        for name in names:
            best = tuning.search_grid(loss_fn, best, name, self.config.search_grids[name])
        return tuning.search_geometric_grid(loss_fn, best, {"learning_rate": 2})

    def find_shortest_run(
        self,
        target_loss: float,
        hyperparameters: Hyperparameters,
        budget_indices: Iterable[int],
        *,
        retune: bool,
    ) -> tuple[Hyperparameters, int | None]:
        """Returns the hyperparameters and the highest budget index that reach `target_loss`.

        Tries `budget_indices` in order, and refines the first that succeeds by bisection. The
        index is None if none succeeds. With `retune`, the learning rate is tuned for each of them.
        """
        failing = None
        for passing in budget_indices:
            if retune:
                hyperparameters = self.tune_hyperparameters(hyperparameters, passing)
            if self.reaches_target(target_loss, hyperparameters, passing):
                break
            failing = passing
        else:
            return hyperparameters, None
        while self.get_step_count(passing) > 1 and (failing is None or failing > passing + 1):
            candidate = passing + 1 if failing is None else (passing + failing) // 2
            if self.reaches_target(target_loss, hyperparameters, candidate):
                passing = candidate
            else:
                failing = candidate
        return hyperparameters, passing
