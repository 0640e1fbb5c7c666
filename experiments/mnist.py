"""Trains on MNIST with the paper's TONGA for 2 epochs, and with plain SGD for 2 and 8 epochs."""

import functools

import optax
from tqdm.auto import tqdm

from experiments import _cli, tasks, training
from experiments._timing import time_call

RUNS = [  # name, optimizer, epochs, learning rates
    ("TONGA, λ = 0.1", training.create_paper_tonga, 2, (0.4, 0.6, 0.9, 1.35)),
    ("SGD", optax.sgd, 2, (0.6, 0.9, 1.35, 2.0)),
    ("SGD", optax.sgd, 8, (0.6, 0.9, 1.35, 2.0)),
]


def main(argv: list[str] | None = None) -> None:
    args = _cli.create_parser(__doc__).parse_args(argv)
    task, rows = tasks.create_mnist_classifier(args.data_dir), []
    for name, optimizer, epoch_count, learning_rates in tqdm(RUNS, disable=None):
        step_count = 4 if args.quick else epoch_count * task.steps_per_epoch
        trainer = training.Trainer(task, training.add_schedule(optimizer))
        batch_indices, losses = task.sample_batch_indices(step_count, seed=0), []
        for learning_rate in learning_rates:
            hyperparameters = {"learning_rate": learning_rate, "step_count": step_count}
            state = trainer.init_state(hyperparameters, seed=0)
            seconds, state = time_call(
                functools.partial(trainer.run_steps, state, hyperparameters, batch_indices)
            )
            losses.append(f"{task.compute_validation_loss(state.params):.4f} at {learning_rate:g}")
        rows.append(
            {
                "optimizer": name,
                "epochs": str(epoch_count),
                "seconds": f"{seconds:.1f}",
                "validation NLL by learning rate": ", ".join(losses),
            }
        )
    _cli.report_table(args, "mnist", rows)


if __name__ == "__main__":
    main()
