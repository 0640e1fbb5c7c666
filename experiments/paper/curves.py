"""Figures 3 and 4: error and NLL against training time, on MNIST or synthetic rectangles."""

import argparse
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from matplotlib import ticker
from tqdm.auto import tqdm

import tonga_optax
from experiments import _cli, _figures, datasets, synthetic, tasks, training, tuning
from experiments._timing import time_call
from experiments.training import Batch, Hyperparameters, Task

METRICS = ("train error", "test error", "train NLL", "test NLL")
EVALUATION_COUNT = 8


class Method(NamedTuple):
    create_optimizer: training.OptimizerFactory  # (schedule, **other hyperparameters)
    batch_size: int
    initial_hyperparameters: Hyperparameters  # where the search starts


def _create_full_matrix_tonga(
    learning_rate: optax.Schedule, damping: float
) -> optax.GradientTransformation:
    precondition = optax.flatten(tonga_optax.scale_by_tonga(damping=damping))
    return optax.chain(precondition, optax.scale_by_learning_rate(learning_rate))


METHODS = {
    "block-diagonal TONGA": Method(
        training.create_paper_tonga, 500, {"learning_rate": 0.16, "damping": 0.01}
    ),
    "tied_tonga": Method(tonga_optax.tied_tonga, 500, {"learning_rate": 1.5e-3}),
    "full-matrix TONGA": Method(
        _create_full_matrix_tonga, 500, {"learning_rate": 0.8, "damping": 0.1}
    ),
    "SGD, batch 1": Method(optax.sgd, 1, {"learning_rate": 0.01}),
    "SGD, batch 400": Method(optax.sgd, 400, {"learning_rate": 0.5}),
    "SGD, batch 1000": Method(optax.sgd, 1000, {"learning_rate": 0.5}),
    "SGD, batch 2000": Method(optax.sgd, 2000, {"learning_rate": 0.5}),
}
LEARNING_RATE_STEP = {"learning_rate": 2.0}
# The update scales between 1 / √λ and 1 / λ, so the learning rate has to change with the damping λ.
DAMPING_STEP = {"damping": 10.0, "learning_rate": 5.0}
DEFAULT_SECONDS = {"mnist": 5.0, "rectangles": 8.0}


def load_problem(args: argparse.Namespace) -> tuple[Task, Batch]:
    """Returns the task, and a test set that is not used for tuning."""
    if args.problem == "mnist":
        x, y = datasets.load_labeled("mnist", args.data_dir)
        _, test = training.split_validation(x / np.float32(255), y, len(x) // 7)
        return tasks.create_mnist_classifier(args.data_dir), test
    x, y = synthetic.generate_rectangles(500 if args.quick else 10_000, seed=1)
    task = tasks.create_rectangles_classifier(n_samples=2_000 if args.quick else 900_000)
    return task, jax.device_put((x / np.float32(255) - 0.5, y))


def measure_curves(
    task: Task, test: Batch, method: Method, time_budget: float, seed_count: int
) -> dict[str, Any]:
    """Tunes `method` for runs of `time_budget` seconds, and repeats the best run for each seed.

    The result's "curves" are (seed_count, EVALUATION_COUNT, 5): the seconds, then `METRICS`.
    """
    task = dataclasses.replace(task, batch_size=method.batch_size)
    trainer = training.Trainer(task, training.add_schedule(method.create_optimizer))
    train_subset = jax.tree.map(lambda array: array[:10_000], task.train)

    @jax.jit
    def compute_metrics(params: Any, *batches: Batch) -> list[jax.Array]:
        outputs = [(task.model.apply(params, x), y) for x, y in batches]
        errors = [(logits.argmax(-1) != y).mean() for logits, y in outputs]
        return errors + [task.loss_fn(logits, y).mean() for logits, y in outputs]

    def record_curve(
        hyperparameters: Hyperparameters, step_count: int, seed: int = 0, evaluation_count: int = 1
    ) -> list[list[float]]:
        hyperparameters = hyperparameters | {"step_count": step_count}
        state, total_seconds, curve = trainer.init_state(hyperparameters, seed), 0.0, []
        for batch in np.array_split(task.sample_batch_indices(step_count, seed), evaluation_count):
            run_steps = functools.partial(trainer.run_steps, state, hyperparameters, batch)
            seconds, state = time_call(run_steps)
            total_seconds += seconds
            metrics = compute_metrics(state.params, train_subset, test)
            curve.append([total_seconds, *map(float, metrics)])
        return curve

    initial = method.initial_hyperparameters
    record_curve(initial, 1)  # compiles
    probe_steps = EVALUATION_COUNT
    while (probe_seconds := record_curve(initial, probe_steps)[0][0]) < time_budget / 10:
        probe_steps *= 4
    step_count = max(int(time_budget / probe_seconds * probe_steps), EVALUATION_COUNT)

    def compute_validation_loss(hyperparameters: Hyperparameters) -> float:
        params = trainer.train_params(hyperparameters | {"step_count": step_count}, step_count)
        return task.compute_validation_loss(params)

    extra_steps = [DAMPING_STEP, LEARNING_RATE_STEP] if "damping" in initial else []
    best = tuning.search_geometric_grid(
        compute_validation_loss, initial, LEARNING_RATE_STEP, *extra_steps
    )
    seeds = range(1, seed_count + 1)
    return {
        "hyperparameters": best,
        "epochs": step_count * method.batch_size / len(task.train[0]),
        "curves": [record_curve(best, step_count, seed, EVALUATION_COUNT) for seed in seeds],
    }


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("problem", choices=DEFAULT_SECONDS)
    parser.add_argument(
        "--seconds", type=float, help=f"time budget of one run (default: {DEFAULT_SECONDS})"
    )
    parser.add_argument("--seeds", type=int, default=9, help="number of initializations to average")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args(argv)
    time_budget = 0.01 if args.quick else args.seconds or DEFAULT_SECONDS[args.problem]
    seed_count = 2 if args.quick else args.seeds
    cache, rows = _cli.ResultCache(args, f"curves-{args.problem}"), []
    get_problem = functools.cache(lambda: load_problem(args))

    def measure_method(name: str) -> dict[str, Any]:
        return measure_curves(*get_problem(), METHODS[name], time_budget, seed_count)

    figure, axes = _figures.create_subplots(2, 2, width=4.8, height=3.2)
    for name in tqdm(args.methods, disable=None):
        cache_key = [name, time_budget, seed_count]
        result = cache.get_or_compute(cache_key, functools.partial(measure_method, name))
        seconds, *means = np.mean(result["curves"], 0).T
        standard_errors = np.std(result["curves"], 0).T[1:] / max(seed_count - 1, 1) ** 0.5
        row = {
            "method": name,
            "hyperparameters": tuning.format_hyperparameters(result["hyperparameters"]),
            "epochs": f"{result['epochs']:.2g}",
            "seconds": f"{seconds[-1]:.1f}",
        }
        for ax, metric, mean, error in zip(axes, METRICS, means, standard_errors, strict=True):
            ax.errorbar(seconds, mean, error, label=name, linestyle="--" if "SGD" in name else "-")
            ax.set(xlabel="training time, s", ylabel=metric, yscale="log")
            ax.yaxis.set(major_formatter="{x:g}", minor_locator=ticker.LogLocator(subs=(2, 5)))
            ax.yaxis.set_minor_formatter("{x:g}")
            row[metric] = f"{mean[-1]:.4f} ± {error[-1]:.4f}"
        rows.append(row)
    for ax in axes:  # at its best learning rate, a large batch starts with an NLL far above 1
        ax.set_ylim(top=min(ax.get_ylim()[1], 1))
    figure.suptitle("MNIST" if args.problem == "mnist" else "Synthetic rectangles")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    _cli.report_table(args, f"curves-{args.problem}", rows)
    _figures.save_figure(figure, _cli.get_output_path(args, f"curves-{args.problem}.png"))


if __name__ == "__main__":
    main()
