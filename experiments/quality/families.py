"""Seeded families of data whose topology is known, each at any number of samples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator


class Dataset(NamedTuple):
    """Generated data.

    Attributes:
      x: (n_samples, n_features).
      classes: (n_samples,). Each class is connected in `x`, and should be in an embedding.
      colors: (n_samples,), what a plot shows.
      previous_x: for a warm start, earlier features of the same samples. Their embedding is the
        initialization.
    """

    x: np.ndarray
    classes: np.ndarray
    colors: np.ndarray
    previous_x: np.ndarray | None = None


def make_curve(n_samples: int, rng: Generator) -> Dataset:
    """A smooth open curve in 6 dimensions, almost without noise."""
    t = rng.random(n_samples)
    x = np.sin(np.outer(t, rng.uniform(1, 4, 6)) + rng.uniform(0, 6, 6))
    return _make_connected(x + 2e-3 * rng.normal(size=x.shape), t)


def make_trajectory(n_samples: int, rng: Generator) -> Dataset:
    """A bent trajectory, 200 long, under unit noise in 20 dimensions."""
    t, x = rng.random(n_samples), rng.normal(size=(n_samples, 20))
    x[:, :2] += np.column_stack([200 * t, 15 * np.sin(rng.uniform(2, 6) * t)])
    return _make_connected(x, t)


def make_tree(n_samples: int, rng: Generator) -> Dataset:
    """A noisy binary tree of 7 straight branches in 30 dimensions."""
    directions, origins = 8 * rng.normal(size=(7, 30)), np.zeros((7, 30))
    for branch in range(1, 7):
        parent = (branch - 1) // 2
        origins[branch] = origins[parent] + directions[parent]
    branches, t = rng.integers(7, size=n_samples), rng.random((n_samples, 1))
    x = origins[branches] + t * directions[branches] + rng.normal(size=(n_samples, 30))
    return _make_connected(x, branches + t[:, 0])


def make_cycle(n_samples: int, rng: Generator) -> Dataset:
    """A noisy closed curve in 10 dimensions."""
    angle = rng.uniform(0, 2 * np.pi, n_samples)
    harmonics = np.column_stack([f(k * angle) / k**2 for k in (1, 2) for f in (np.cos, np.sin)])
    x = 10 * harmonics @ rng.normal(size=(4, 10)) + rng.normal(size=(n_samples, 10))
    return _make_connected(x, angle)


def make_strip(n_samples: int, rng: Generator) -> Dataset:
    """A uniformly sampled rectangle, 10 to 20 times as long as wide."""
    x = rng.random((n_samples, 2)) * [rng.uniform(10, 20), 1]
    return _make_connected(x, x[:, 0])


def make_swiss_roll(n_samples: int, rng: Generator) -> Dataset:
    angle, height = rng.uniform(1.5 * np.pi, 4.5 * np.pi, n_samples), 21 * rng.random(n_samples)
    x = np.column_stack([angle * np.cos(angle), height, angle * np.sin(angle)])
    return _make_connected(x + 0.05 * rng.normal(size=x.shape), angle)


def make_unequal_clusters(n_samples: int, rng: Generator) -> Dataset:
    """12 Gaussians whose sizes span a factor of 30, and whose widths a factor of 10."""
    classes = _sample_classes(np.geomspace(1, 30, 12), n_samples, rng)
    widths = rng.permutation(np.geomspace(0.1, 1, 12))[classes, None]
    x = 3 * rng.normal(size=(12, 20))[classes] + widths * rng.normal(size=(n_samples, 20))
    return Dataset(x, classes, classes)


def make_rare_clusters(n_samples: int, rng: Generator) -> Dataset:
    """3 large Gaussians, and 8 of 15 samples each."""
    classes = np.r_[rng.integers(3, size=n_samples - 120), np.repeat(np.arange(3, 11), 15)]
    x = 1.5 * rng.normal(size=(11, 30))[classes] + rng.normal(size=(n_samples, 30))
    return Dataset(x, classes, classes)


def make_hubs(n_samples: int, rng: Generator) -> Dataset:
    """6 clusters with log-normal radii in 50 dimensions, whose central samples are hubs."""
    classes, radii = rng.integers(6, size=n_samples), rng.lognormal(0, 0.3, (n_samples, 1))
    x = rng.normal(size=(6, 50))[classes] + radii * rng.normal(size=(n_samples, 50))
    return Dataset(x, classes, classes)


def make_ties(n_samples: int, rng: Generator) -> Dataset:
    """9 integer readings of 3 latent variables in 5 regimes, with many equal distances."""
    classes = _sample_classes(np.array([20.0, 6, 2, 1, 1]), n_samples, rng)
    latent = np.einsum(
        "nl,nlf->nf", rng.normal(size=(n_samples, 3)), rng.normal(0, 2, (5, 3, 9))[classes]
    )
    return Dataset(np.round(20 * rng.normal(size=(5, 9))[classes] + latent), classes, classes)


def make_warm_start(n_samples: int, rng: Generator) -> Dataset:
    """10 separated classes, initialized from an embedding in which they overlapped."""
    classes = rng.integers(10, size=n_samples)
    centers, noise = rng.normal(size=(10, 25))[classes], rng.normal(size=(n_samples, 25))
    return Dataset(1.6 * centers + noise, classes, classes, 0.5 * centers + noise)


FAMILIES: dict[str, Callable[[int, Generator], Dataset]] = {
    make.__name__.removeprefix("make_"): make
    for make in (
        make_curve, make_trajectory, make_tree, make_cycle, make_strip, make_swiss_roll,
        make_unequal_clusters, make_rare_clusters, make_hubs, make_ties, make_warm_start,
    )
}  # fmt: skip


def generate_dataset(family: str, n_samples: int, seed: int) -> Dataset:
    return FAMILIES[family](n_samples, np.random.default_rng([seed, n_samples]))


def _make_connected(x: np.ndarray, colors: np.ndarray) -> Dataset:
    return Dataset(x, np.zeros(len(x), int), colors)


def _sample_classes(weights: np.ndarray, n_samples: int, rng: Generator) -> np.ndarray:
    return rng.choice(len(weights), n_samples, p=weights / weights.sum())
