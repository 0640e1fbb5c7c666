"""Compares `batch_tonga` with baselines on four PDEs and a regression: the error at equal time.

docs/benchmarks.md describes the method. An interrupted run resumes from its cached results.
"""

import argparse
import dataclasses
import functools
import math
import statistics
from typing import Any

import jax
import optax
from tqdm.auto import tqdm

import tonga_optax
from experiments import _cli, equations, tuning
from experiments._timing import time_call
from experiments.benchmarks.optimizer_configs import BASELINES, TONGA_CONFIGS, OptimizerConfig
from experiments.benchmarks.runner import SEEDS, Runner
from experiments.equations import LeastSquaresTask
from experiments.training import Hyperparameters, add_schedule

type Result = tuple[Hyperparameters, float]  # the best hyperparameters, and their median error

FULL_BATCH_SIZES = (256, 1024)  # for the methods that need the same points at every step


def _create_timed_runner(
    config: OptimizerConfig, task: LeastSquaresTask, time_budget: float, cache: _cli.ResultCache
) -> Runner:
    """Returns a runner whose step budget takes `time_budget` seconds, excluding compilation."""
    runner = Runner(config, task, 0, cache)

    def measure_step_budget() -> int:
        runner.measure_seconds(1)  # compiles
        step_count = 4
        while (seconds := runner.measure_seconds(step_count)) < time_budget / 4:
            step_count *= 2
        return max(round(step_count * time_budget / seconds), 1)

    runner.step_budget = cache.get_or_compute(["steps", time_budget], measure_step_budget)
    return runner


def run_stochastic(
    task: LeastSquaresTask, config: OptimizerConfig, time_budget: float, cache: _cli.ResultCache
) -> Result:
    runner = _create_timed_runner(config, task, time_budget, cache)
    names = [name for name in config.search_grids if name != "weight_decay"]
    best = runner.tune_hyperparameters(config.initial_hyperparameters, names=names)
    return {"steps": runner.step_budget} | best, runner.get_median_loss(best)


def run_lbfgs(task: LeastSquaresTask, time_budget: float, cache: _cli.ResultCache) -> Result:
    config = OptimizerConfig(lambda step_count: optax.lbfgs(memory_size=50), {})
    task = dataclasses.replace(task, update_inputs="line_search")
    runner = _create_timed_runner(config, task, time_budget, cache)
    return {"steps": runner.step_budget, "batch": task.batch_size}, runner.get_median_loss({})


def run_levenberg_marquardt(
    task: LeastSquaresTask, time_budget: float, cache: _cli.ResultCache
) -> Result:
    """Runs Optimistix's solver with conjugate gradients: its default takes seconds per step."""
    import lineax
    import optimistix

    linear_solver = lineax.Normal(lineax.CG(rtol=0.0, atol=0.0, max_steps=100))
    solver: Any = optimistix.BestSoFarLeastSquares(
        optimistix.LevenbergMarquardt(rtol=1e-12, atol=1e-12, linear_solver=linear_solver)
    )

    @functools.partial(jax.jit, static_argnums=2)
    def solve(params: Any, batch: Any, step_count: int) -> Any:
        return optimistix.least_squares(
            task.compute_residuals, solver, params, batch, max_steps=step_count, throw=False
        ).value

    def run_solver(step_count: int, seed: int) -> tuple[float, float]:
        indices = task.sample_batch_indices(1, seed)[0]
        params, batch = task.init_params(seed), (task.train[0][indices], task.train[1][indices])
        seconds, params = time_call(lambda: solve(params, batch, step_count))
        return seconds, task.compute_validation_loss(params)

    def measure_step_budget() -> int:
        probe_steps = 20
        run_solver(probe_steps, 0)  # compiles
        return math.ceil(probe_steps * time_budget / run_solver(probe_steps, 0)[0])

    step_count = cache.get_or_compute("steps", measure_step_budget)
    runs = [cache.get_or_compute(s, functools.partial(run_solver, step_count, s)) for s in SEEDS]
    median_error = statistics.median(error for _, error in runs)
    return {"steps": step_count, "batch": task.batch_size}, median_error


def _disable_weight_decay(config: OptimizerConfig) -> OptimizerConfig:
    hyperparameters = config.initial_hyperparameters | {"weight_decay": 0.0}
    return config._replace(initial_hyperparameters=hyperparameters)


FULL_BATCH_METHODS = {"L-BFGS": run_lbfgs, "Levenberg-Marquardt": run_levenberg_marquardt}
UPDATE_INPUTS: dict[str, equations.UpdateInputs] = {
    "batch_tonga": "residual_fn",
    "batch_tonga-rows": "jacobian",
}
STOCHASTIC_CONFIGS = {
    **{name: _disable_weight_decay(BASELINES[name]) for name in ("AdamW", "Muon", "SOAP")},
    "tied_tonga": TONGA_CONFIGS["tied_tonga"],
    **dict.fromkeys(
        UPDATE_INPUTS,
        OptimizerConfig(add_schedule(tonga_optax.batch_tonga), {"learning_rate": 0.5}),
    ),
}


def benchmark_task(task_name: str, args: argparse.Namespace) -> list[_cli.TableRow]:
    task = equations.TASKS[task_name]()

    def open_cache(name: str) -> _cli.ResultCache:
        backend = f"jax{jax.__version__}-{jax.default_backend()}"
        return _cli.ResultCache(args, f"residuals-{backend}-{args.seconds}-{task_name}-{name}")

    def run_optimizer(name: str) -> Result:
        if name in FULL_BATCH_METHODS:
            results = [
                FULL_BATCH_METHODS[name](
                    dataclasses.replace(task, batch_size=size),
                    args.seconds,
                    open_cache(f"{name}-{size}"),
                )
                for size in FULL_BATCH_SIZES
            ]
            return min(results, key=lambda result: result[1])
        variant = dataclasses.replace(task, update_inputs=UPDATE_INPUTS.get(name, "gradient"))
        return run_stochastic(variant, STOCHASTIC_CONFIGS[name], args.seconds, open_cache(name))

    results = {name: run_optimizer(name) for name in tqdm(args.optimizers, task_name, disable=None)}
    return [
        {
            "task": task_name,
            "optimizer": name,
            "hyperparameters": tuning.format_hyperparameters(hyperparameters),
            "relative error": f"{error:.1e}",
        }
        for name, (hyperparameters, error) in results.items()
    ]


def main(argv: list[str] | None = None) -> None:
    parser, names = _cli.create_parser(__doc__), [*STOCHASTIC_CONFIGS, *FULL_BATCH_METHODS]
    parser.add_argument(
        "--tasks", nargs="+", choices=equations.TASKS, default=list(equations.TASKS)
    )
    parser.add_argument("--optimizers", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=2.0, help="time budget of one run")
    args = parser.parse_args(argv)
    args.seconds = 0.02 if args.quick else args.seconds
    rows = [row for task_name in args.tasks for row in benchmark_task(task_name, args)]
    _cli.report_table(args, "residuals", rows)


if __name__ == "__main__":
    main()
