"""The effect of damping λ, rank k and refresh interval b on the loss after one epoch of MNIST."""

import functools
from typing import Any

from tqdm.auto import tqdm

from experiments import _cli, tasks, training, tuning

BASE_OPTIONS = {"damping": 0.01, "rank": 5, "refresh_every": 50}
SWEEPS: dict[str, list[Any]] = {
    "damping": [10.0**power for power in range(-6, 2)],
    "rank": [1, 20],
    "refresh_every": [1, 10],
}


def tune_learning_rate(
    task: training.Task, step_count: int, options: dict[str, Any]
) -> tuple[float, float]:
    """Returns the best learning rate for TONGA with `options`, and its validation loss."""
    trainer = training.Trainer(task, training.add_schedule(training.create_paper_tonga, **options))

    @functools.cache
    def compute_loss(learning_rate: float) -> float:
        hyperparameters = {"learning_rate": learning_rate, "step_count": step_count}
        return task.compute_validation_loss(trainer.train_params(hyperparameters, step_count))

    learning_rate = tuning.search_geometric_grid(
        lambda candidate: compute_loss(candidate["learning_rate"]),
        {"learning_rate": 4 * options["damping"] ** 0.7},
        {"learning_rate": 2},
    )["learning_rate"]
    return learning_rate, compute_loss(learning_rate)


def main(argv: list[str] | None = None) -> None:
    args = _cli.create_parser(__doc__).parse_args(argv)
    task = tasks.create_mnist_classifier(args.data_dir)
    cache, rows = _cli.ResultCache(args, "sensitivity"), []
    step_count = 3 if args.quick else task.steps_per_epoch
    variants = [BASE_OPTIONS | {name: value} for name in SWEEPS for value in SWEEPS[name]]
    for options in tqdm(variants[-1:] if args.quick else variants, disable=None):
        compute = functools.partial(tune_learning_rate, task, step_count, options)
        learning_rate, loss = cache.get_or_compute(options, compute)
        row = {symbol: f"{value:g}" for symbol, value in zip("λkb", options.values(), strict=True)}
        row |= {"best learning rate": f"{learning_rate:.2g}", "validation NLL": f"{loss:.3f}"}
        rows.append(row)
    _cli.report_table(args, "sensitivity", rows)


if __name__ == "__main__":
    main()
