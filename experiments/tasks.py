"""The image and text tasks of the experiments."""

from pathlib import Path

import jax
import numpy as np
import optax

from experiments import datasets, models, synthetic
from experiments.training import Batch, Task, split_validation

CONTEXT_LENGTH = 32


def _load_mnist_splits(data_dir: Path | None) -> tuple[Batch, Batch]:
    x, y = datasets.load_labeled("mnist", data_dir)
    x, y = x[:60_000], y[:60_000]
    return split_validation(x / np.float32(255), y, len(x) // 6)


def create_mnist_classifier(data_dir: Path | None) -> Task:
    return Task(models.MLP((256, 10)), *_load_mnist_splits(data_dir), batch_size=250)


def create_mnist_autoencoder(data_dir: Path | None) -> Task:
    def compute_losses(logits: jax.Array, pixels: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, pixels).sum(-1)

    (train, _), (validation, _) = _load_mnist_splits(data_dir)
    model = models.MLP((256, 128, 64, 16, 64, 128, 256, 784))
    return Task(model, (train, train), (validation, validation), 250, compute_losses)


def create_rectangles_classifier(data_dir: Path | None = None, n_samples: int = 300_000) -> Task:
    validation_size = min(n_samples // 4, 10_000)
    x, y = synthetic.generate_rectangles(n_samples + validation_size)
    splits = split_validation(x / np.float32(255) - 0.5, y, validation_size)
    return Task(models.MLP((200, 200, 100, 2)), *splits, batch_size=250)


def create_mnist_convnet(data_dir: Path | None) -> Task:
    # On a CPU, XLA runs convolutions 15 times slower inside a loop.
    return Task(models.ConvNet(), *_load_mnist_splits(data_dir), batch_size=125, steps_per_call=1)


def create_shakespeare_transformer(data_dir: Path | None, width: int) -> Task:
    alphabet, tokens = np.unique(list(datasets.shakespeare(data_dir)), return_inverse=True)
    length = CONTEXT_LENGTH + 1
    sequences = tokens[: len(tokens) // length * length].reshape(-1, length)
    splits = split_validation(sequences[:, :-1], sequences[:, 1:], len(sequences) // 40)
    return Task(models.Transformer(len(alphabet), width), *splits, batch_size=32)
