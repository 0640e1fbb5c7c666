"""Figures 1 and 2: the block structure of the gradient covariance of a 16-50-26 network on Letter.

Figure 2 is repeated at several learning rates, because the paper does not give its own.
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from experiments import _cli, _figures, datasets, models, training
from tonga_optax import diagnostics

RANKS = [*range(1, 41), 60, 100, 200, 400, 800]
BATCH_SIZE = 8
# On the mean gradient of a batch. The step size per example is smaller by `BATCH_SIZE`.
SGD_LEARNING_RATES = (0.08, 0.2, 0.4, 0.8, 1.2, 1.6, 2.0)
PLOTTED_LEARNING_RATES = (0.08, 1.6)
TONGA_LEARNING_RATES = (0.025, 0.05, 0.1, 0.2, 0.4)
PUBLISHED_ERRORS = {"diagonal": 0.8, "blocks": 0.35}


def compute_unit_gradients(
    task: training.Task, params: optax.Params, n_samples: int
) -> list[np.ndarray]:
    """Returns each layer's centered per-example gradients (n_samples, n_inputs + 1, n_units)."""
    examples = jax.tree.map(lambda array: array[:n_samples, None], task.train)
    layers = _compute_example_gradients(task, params, examples)["params"].values()
    joined = [np.concatenate([layer["kernel"], layer["bias"][:, None]], 1) for layer in layers]
    return [layer - layer.mean(0) for layer in joined]


@functools.partial(jax.jit, static_argnums=0)
def _compute_example_gradients(task: training.Task, params: optax.Params, examples: Any) -> Any:
    return jax.vmap(jax.grad(task.compute_loss), (None, 0))(params, examples)


def measure_errors(task: training.Task, params: optax.Params, n_samples: int) -> dict[str, Any]:
    """Returns the errors of the covariance approximations, and the validation accuracy."""
    gradients = compute_unit_gradients(task, params, n_samples)
    x, y = task.validation
    accuracy = np.mean(np.argmax(task.model.apply(params, x), -1) == y)
    return diagnostics.approximation_errors(gradients, RANKS)._asdict() | {"accuracy": accuracy}


def format_errors(errors: dict[str, Any]) -> _cli.TableRow:
    is_full_matrix_better = np.greater(errors["block_low_rank"], errors["low_rank"])
    return {
        "validation accuracy": f"{errors['accuracy']:.2f}",
        "diagonal": f"{errors['diagonal']:.2f}",
        "blocks": f"{errors['blocks']:.2f}",
        "blocks at k = 6": f"{errors['block_low_rank'][RANKS.index(6)]:.2f}",
        "crossover rank": str(RANKS[is_full_matrix_better.argmax()]),
    }


def plot_correlations(gradients_by_optimizer: dict[str, list[np.ndarray]]) -> Figure:
    figure, (*axes, zoomed_ax) = _figures.create_subplots(1, 3, height=3.3)
    for ax, (name, layers) in zip(axes, gradients_by_optimizer.items(), strict=True):
        by_unit = [layer.swapaxes(1, 2).reshape(len(layer), -1) for layer in layers]
        correlations = abs(np.corrcoef(np.concatenate(by_unit, 1).T, dtype=np.float32))
        image = ax.imshow(correlations, cmap="Greys", vmin=0, vmax=0.4)
        ax.set(title=f"after an epoch of {name}", xlabel="parameter", ylabel="parameter")
    zoomed_ax.imshow(correlations, cmap="Greys", vmin=0, vmax=0.4)
    zoomed_ax.set(title=f"{name}, zoomed", xlabel="parameter", xlim=(700, 1100), ylim=(1100, 700))
    figure.colorbar(image, label="|correlation|", extend="max", shrink=0.8)
    return figure


def plot_errors(errors_by_learning_rate: dict[float, dict[str, Any]]) -> Figure:
    figure, axes = _figures.create_subplots(1, 3, width=3.8, height=3.3)
    block_color, full_matrix_color, diagonal_color = _figures.COLORS[:3]
    for ax, learning_rate in zip(axes, PLOTTED_LEARNING_RATES, strict=False):
        errors = errors_by_learning_rate[learning_rate]
        ax.semilogx(RANKS, errors["block_low_rank"], color=block_color, label="blocks")
        ax.semilogx(RANKS, errors["low_rank"], color=full_matrix_color, label="full matrix")
        ax.axhline(errors["diagonal"], color=diagonal_color, label="diagonal")
        ax.set(title=f"SGD at learning rate {learning_rate:g}", xlabel="rank k")
    for name, color in (("blocks", block_color), ("diagonal", diagonal_color)):
        values = [errors[name] for errors in errors_by_learning_rate.values()]
        axes[2].plot(list(errors_by_learning_rate), values, "o-", color=color)
        for ax in axes:
            ax.axhline(PUBLISHED_ERRORS[name], color=color, ls=":", label=f"{name} in the paper")
    axes[2].set(title="SGD, blocks at full rank", xlabel="learning rate")
    for ax in axes:
        ax.set(ylabel="‖C − Ĉ‖² / ‖C‖²", ylim=(0, 1.02))
    legend_entries = axes[0].get_legend_handles_labels()
    figure.legend(*legend_entries, loc="outside lower center", ncols=5, frameon=False)
    return figure


def create_task(args: argparse.Namespace) -> training.Task:
    x, y = datasets.load_labeled("letter", args.data_dir)
    x = ((x - x.mean(0)) / x.std(0)).astype(np.float32)
    splits = training.split_validation(x, y, len(x) // 5)
    return training.Task(models.MLP((5 if args.quick else 50, 26)), *splits, BATCH_SIZE)


def main(argv: list[str] | None = None) -> None:
    args = _cli.create_parser(__doc__).parse_args(argv)
    task, cache = create_task(args), _cli.ResultCache(args, "blocks")
    n_samples = 50 if args.quick else len(task.train[0])
    params, best_learning_rates = {}, {}
    for name, optimizer, learning_rates in (
        ("SGD", optax.sgd, SGD_LEARNING_RATES),
        ("TONGA", training.create_paper_tonga, TONGA_LEARNING_RATES),
    ):
        trainer, losses = training.Trainer(task, optimizer), []
        for rate in learning_rates:
            params[name, rate] = trainer.train_params({"learning_rate": rate}, task.steps_per_epoch)
            losses.append(task.compute_validation_loss(params[name, rate]))
        best_learning_rates[name] = learning_rates[np.nanargmin(losses)]

    runs = [*(("SGD", r) for r in SGD_LEARNING_RATES), ("TONGA", best_learning_rates["TONGA"])]
    errors = {
        run: cache.get_or_compute(
            run, functools.partial(measure_errors, task, params[run], n_samples)
        )
        for run in tqdm(runs, disable=None)
    }
    rows = [
        {"optimizer": name, "learning rate": f"{rate:g}"} | format_errors(errors[name, rate])
        for name, rate in runs
    ]
    _cli.report_table(args, "blocks", rows)
    gradients = {
        name: compute_unit_gradients(task, params[name, rate], n_samples)
        for name, rate in best_learning_rates.items()
    }
    _figures.save_figure(plot_correlations(gradients), _cli.get_output_path(args, "figure1.png"))
    error_figure = plot_errors({rate: errors["SGD", rate] for rate in SGD_LEARNING_RATES})
    _figures.save_figure(error_figure, _cli.get_output_path(args, "figure2.png"))


if __name__ == "__main__":
    main()
