"""Synthetic datasets."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_images

IMAGE_SIZE = 28


def generate_rectangles(n_samples: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Imitates Rectangles-images: uint8 images (n_samples, 784), labeled 1 if height > width.

    Each image is a photograph patch with a rectangle that is filled from a second patch.
    """
    rng = np.random.default_rng(seed)
    photos = np.mean(load_sample_images().images, axis=-1).astype(np.uint8)
    windows = sliding_window_view(photos, (IMAGE_SIZE, IMAGE_SIZE), axis=(1, 2))  # type: ignore[call-overload]
    sizes = [
        (height, width)
        for height in range(10, IMAGE_SIZE + 1)
        for width in range(10, IMAGE_SIZE + 1)
        if abs(height - width) >= 5 and 0.25 <= height * width / IMAGE_SIZE**2 <= 0.75
    ]
    height, width = rng.choice(sizes, n_samples).T

    def sample_patches() -> np.ndarray:
        return windows[tuple(rng.integers(count, size=n_samples) for count in windows.shape[:3])]

    def sample_interval_mask(length: np.ndarray) -> np.ndarray:
        offset = np.arange(IMAGE_SIZE) - rng.integers(IMAGE_SIZE - length + 1)[:, None]
        return (offset >= 0) & (offset < length[:, None])

    is_inside = sample_interval_mask(height)[:, :, None] & sample_interval_mask(width)[:, None, :]
    return np.where(is_inside, sample_patches(), sample_patches()).reshape(n_samples, -1), (
        height > width
    ).astype(np.int64)


def generate_hierarchy(n_samples: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns samples (n_samples, 50) in 6 groups of 5 clusters of 4 subclusters, and their groups.

    Each subcluster is a Gaussian in its own 8-dimensional subspace, plus isotropic noise.
    """
    rng = np.random.default_rng(seed)
    centers = sum(
        std * rng.normal(size=(*shape, 50))
        for std, shape in [(3.0, (6, 1, 1)), (1.5, (6, 5, 1)), (0.8, (6, 5, 4))]
    )
    subclusters = rng.integers(120, size=n_samples)
    x = 0.2 * rng.standard_normal((n_samples, 50), np.float32)
    for label, center in enumerate(np.reshape(centers, (120, 50))):
        indices = np.flatnonzero(subclusters == label)
        x[indices] += center + rng.normal(size=(len(indices), 8)) @ rng.normal(0, 0.25, (8, 50))
    return x, subclusters // 20
