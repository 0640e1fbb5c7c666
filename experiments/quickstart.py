"""Trains a network on scikit-learn's digits with TONGA and SGD, and embeds its features."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import optax
from matplotlib.figure import Figure

import tonga_optax
import tsne_init
from experiments import _figures, datasets, models, training

STEP_COUNT, EVALUATION_COUNT = 200, 20
OPTIMIZERS: dict[str, tuple[Callable, tuple[float, ...]]] = {  # with their learning rates
    "SGD": (optax.sgd, (0.25, 0.5, 1.0, 2.0, 4.0)),
    "TONGA, as in the paper": (training.create_paper_tonga, (0.125, 0.25, 0.5, 1.0, 2.0)),
    "tied_tonga": (tonga_optax.tied_tonga, (0.002, 0.004, 0.008, 0.016, 0.032)),
}


def tune_learning_rate(
    task: training.Task, optimizer: Callable, learning_rates: tuple[float, ...]
) -> tuple[float, list[float], optax.Params]:
    """Returns the best learning rate, its validation loss curve and its final parameters."""
    trainer, runs = training.Trainer(task, training.add_schedule(optimizer)), []
    for learning_rate in learning_rates:
        hyperparameters = {"learning_rate": learning_rate, "step_count": STEP_COUNT}
        state, losses = trainer.init_state(hyperparameters, seed=0), []
        for indices in np.split(task.sample_batch_indices(STEP_COUNT, seed=0), EVALUATION_COUNT):
            state = trainer.run_steps(state, hyperparameters, indices)
            losses.append(task.compute_validation_loss(state.params))
        runs.append((learning_rate, losses, state.params))
    return min(runs, key=lambda run: np.nan_to_num(run[1][-1], nan=np.inf))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="output directory")
    output_directory = parser.parse_args(argv).out
    x, y = datasets.load_labeled("digits")
    permutation = np.random.default_rng(0).permutation(len(x))
    x, y = x[permutation].astype(np.float32) / 16, y[permutation]
    splits = training.split_validation(x, y, 400)
    task = training.Task(models.MLP((64, 32, 10)), *splits, batch_size=50)

    figure = Figure((12, 7.4), layout="constrained")
    loss_ax, *embedding_axes = figure.subplots(2, 3).ravel()
    evaluation_steps = np.linspace(0, STEP_COUNT, EVALUATION_COUNT + 1)[1:]
    print(f"{'optimizer':24}{'best learning rate':>20}{'validation loss':>18}")
    for color, name in zip(_figures.COLORS, OPTIMIZERS, strict=False):
        learning_rate, losses, params = tune_learning_rate(task, *OPTIMIZERS[name])
        print(f"{name:24}{learning_rate:20g}{losses[-1]:18.3f}")
        loss_ax.semilogy(evaluation_steps, losses, label=name, color=color)
    loss_ax.set(title="Training on the digits", xlabel="step", ylabel="validation loss")
    loss_ax.spines[["top", "right"]].set_visible(False)
    loss_ax.legend(frameon=False)

    comparison = tsne_init.compare_inits(task.model.apply(params, x, return_features=True), y)
    print(f"\nt-SNE of the last hidden layer, as trained by {name}\n{comparison}")
    for ax, (init, result) in zip(embedding_axes, comparison.results.items(), strict=True):
        tsne_init.plot(result, y, ax=ax, title=f"t-SNE from {init}", legend=ax is embedding_axes[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    _figures.save_figure(figure, output_directory / "quickstart.png")


if __name__ == "__main__":
    main()
