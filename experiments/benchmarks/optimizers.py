"""Compares `tied_tonga` with tuned baselines: steps and time to the best baseline's loss.

docs/benchmarks.md describes the method. An interrupted run resumes from its cached results.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from experiments import _cli, bert, poisson, tasks, training, tuning
from experiments.benchmarks.optimizer_configs import BASELINES, TONGA_CONFIGS
from experiments.benchmarks.runner import BUDGET_RATIO, Runner
from experiments.training import Hyperparameters

type ShortestRun = tuple[Hyperparameters, int | None]  # see `Runner.find_shortest_run`


class TaskConfig(NamedTuple):
    create_task: Callable[..., training.Task]
    step_budget: int
    tonga_variants: tuple[str, ...] = ("tied_tonga",)
    # For an expensive task: the cheaper task whose tuned hyperparameters the baselines start from.
    proxy_task: str | None = None


class Timing(NamedTuple):
    compile_seconds: float
    step_seconds: float


_create_narrow_transformer = functools.partial(tasks.create_shakespeare_transformer, width=128)
_create_wide_transformer = functools.partial(tasks.create_shakespeare_transformer, width=256)
TASK_CONFIGS = {
    "classifier": TaskConfig(tasks.create_mnist_classifier, 500, tuple(TONGA_CONFIGS)),
    "autoencoder": TaskConfig(tasks.create_mnist_autoencoder, 500, tuple(TONGA_CONFIGS)),
    "rectangles": TaskConfig(tasks.create_rectangles_classifier, 500, tuple(TONGA_CONFIGS)),
    "convnet": TaskConfig(tasks.create_mnist_convnet, 400),
    "poisson": TaskConfig(poisson.create_task, 1000),
    "fine-tuning": TaskConfig(bert.create_fine_tuning_task, 200),
    "transformer-128": TaskConfig(_create_narrow_transformer, 300),
    "transformer-256": TaskConfig(_create_wide_transformer, 300, proxy_task="transformer-128"),
    "transformer-long": TaskConfig(_create_narrow_transformer, 1200, proxy_task="transformer-128"),
}
TONGA_BUDGET_INDICES = (2, 0, -3, -6)
MIN_BASELINE_BUDGET_INDEX = -12  # 4 times the step budget
SEED_VARIATION_BOUND = 1.01  # one seed's loss beyond this ratio to the target rules out the median
TIMING_STEP_MULTIPLE = 20  # a multiple of every optimizer's refresh interval
MIN_TIMING_SECONDS = 0.3


class Benchmark:
    """All optimizers on one task."""

    def __init__(self, task_name: str, args: argparse.Namespace) -> None:
        self.task_name, self.args, self.config = task_name, args, TASK_CONFIGS[task_name]
        task = self.config.create_task(args.data_dir)
        step_budget = 3 if args.quick else self.config.step_budget
        self.runners = {
            name: Runner(config, task, step_budget, self.open_cache(name))
            for name, config in (BASELINES | TONGA_CONFIGS).items()
            if name in BASELINES or name in self.config.tonga_variants
        }

    def open_cache(self, name: str) -> _cli.ResultCache:
        backend = f"jax{jax.__version__}-{jax.default_backend()}"
        return _cli.ResultCache(self.args, f"optimizers-{backend}-{self.task_name}-{name}")

    def tune_optimizer(self, name: str) -> Hyperparameters:
        """Returns the best hyperparameters for a run of the task's step budget."""
        runner = self.runners[name]
        if name in BASELINES and self.config.proxy_task:
            initial = Benchmark(self.config.proxy_task, self.args).tune_optimizer(name)
            retuned_names = ["momentum"] if name in ("Muon", "SOAP") else []
            return runner.tune_hyperparameters(initial, names=retuned_names)
        initial = runner.config.initial_hyperparameters
        return runner.tune_hyperparameters(initial, names=runner.config.search_grids)

    def find_target_loss(self) -> tuple[float, str]:
        """Returns the lowest median loss of the first seed's two best baselines, and its name."""
        tuned = {name: self.tune_optimizer(name) for name in BASELINES}
        best_two = sorted(BASELINES, key=lambda name: self.runners[name].get_loss(tuned[name]))[:2]
        return min((self.runners[name].get_median_loss(tuned[name]), name) for name in best_two)

    def measure_timings(self) -> dict[str, Timing]:
        """Interleaves the optimizers, so that changes in machine load affect all of them."""

        def time_all_runners(step_count: int) -> list[float]:
            return [runner.measure_seconds(step_count) for runner in self.runners.values()]

        compile_seconds, step_count = time_all_runners(1), TIMING_STEP_MULTIPLE
        if not self.args.quick:
            step_count *= math.ceil(MIN_TIMING_SECONDS / np.median(time_all_runners(step_count)))
        repeats = [time_all_runners(step_count) for _ in range(1 if self.args.quick else 3)]
        timings = map(Timing, compile_seconds, np.median(repeats, 0) / step_count)
        return dict(zip(self.runners, timings, strict=True))

    def find_shortest_tonga_run(self, name: str, target_loss: float) -> ShortestRun:
        runner, retune = self.runners[name], self.config.proxy_task is None
        initial = runner.config.initial_hyperparameters
        tuned = runner.tune_hyperparameters(initial, TONGA_BUDGET_INDICES[0])
        indices = TONGA_BUDGET_INDICES if retune else TONGA_BUDGET_INDICES[:2]
        return runner.find_shortest_run(target_loss, tuned, indices, retune=retune)

    def find_shortest_baseline_run(
        self, name: str, target_loss: float, step_speedup: float
    ) -> ShortestRun:
        """Allows `step_speedup` times the step budget, which is the best baseline's time."""
        runner, tuned = self.runners[name], self.tune_optimizer(name)
        equal_time_index = -round(math.log(step_speedup, BUDGET_RATIO))
        min_index = int(np.clip(equal_time_index, MIN_BASELINE_BUDGET_INDEX, 0))
        if not self.config.proxy_task:
            indices = [*range(0, min_index, -6), min_index]
            return runner.find_shortest_run(target_loss, tuned, indices, retune=True)
        if runner.get_loss(tuned, min_index) > SEED_VARIATION_BOUND * target_loss:
            return tuned, None
        return runner.find_shortest_run(target_loss, tuned, [0, min_index], retune=False)

    def compare_tuned(self) -> list[_cli.TableRow]:
        cached = self.open_cache("timings").get_or_compute("seconds", self.measure_timings)
        timings = {name: Timing(*values) for name, values in cached.items()}
        target_loss, best_baseline = self.find_target_loss()
        runs = {
            name: self.find_shortest_baseline_run(
                name, target_loss, timings[best_baseline].step_seconds / timings[name].step_seconds
            )
            for name in BASELINES
        }
        for name in self.config.tonga_variants:
            runs[name] = self.find_shortest_tonga_run(name, target_loss)
        return self.format_runs(target_loss, runs, timings)

    def format_runs(
        self, target_loss: float, runs: dict[str, ShortestRun], timings: dict[str, Timing]
    ) -> list[_cli.TableRow]:
        step_counts: dict[str, float] = {
            name: self.runners[name].get_step_count(budget_index)
            for name, (_, budget_index) in runs.items()
            if budget_index is not None
        }
        seconds = {name: count * timings[name].step_seconds for name, count in step_counts.items()}

        def format_speedup(name: str, costs: dict[str, float]) -> str:
            if name not in costs:
                return "not reached"
            baseline_cost = min(cost for other, cost in costs.items() if other in BASELINES)
            return f"{costs[name]:.4g} ({baseline_cost / costs[name]:.2f}×)"

        def format_loss_at_budget(name: str) -> str:
            if name in TONGA_CONFIGS and name in step_counts:
                return ""
            return f"{self.runners[name].get_loss(self.tune_optimizer(name)):.4g}"

        return [
            {
                "task (target loss)": f"{self.task_name} ({target_loss:.4g})",
                "optimizer": name,
                "hyperparameters": tuning.format_hyperparameters(runs[name][0]),
                "loss, seed 0": format_loss_at_budget(name),
                "steps (speedup)": format_speedup(name, step_counts),
                "seconds (speedup)": format_speedup(name, seconds),
                "step, ms": f"{1e3 * timings[name].step_seconds:.3g}",
                "compilation, s": f"{timings[name].compile_seconds:.1f}",
            }
            for name in self.runners
        ]

    def compare_untuned(self) -> _cli.TableRow:
        runner, adamw = self.runners["tied_tonga"], self.tune_optimizer("AdamW")
        losses = {
            "tuned AdamW": self.runners["AdamW"].get_loss(adamw),
            "tied_tonga at 3e-3": runner.get_loss({"learning_rate": 3e-3}),
            "at AdamW's learning rate": runner.get_loss({"learning_rate": adamw["learning_rate"]}),
        }
        return {"task": self.task_name} | {name: f"{loss:.4g}" for name, loss in losses.items()}


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASK_CONFIGS, default=list(TASK_CONFIGS))
    args = parser.parse_args(argv)
    tuned_rows, untuned_rows = [], []
    for task_name in tqdm(args.tasks, disable=None):
        benchmark = Benchmark(task_name, args)
        tuned_rows += benchmark.compare_tuned()
        untuned_rows.append(benchmark.compare_untuned())
    _cli.report_table(args, "optimizers", tuned_rows)
    _cli.report_table(args, "optimizers-untuned", untuned_rows)


if __name__ == "__main__":
    main()
