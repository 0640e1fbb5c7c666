"""The repulsive force by a particle-mesh method.

Points are scattered onto a regular grid, the grid is convolved with the kernel, and the resulting
potential and its gradient are interpolated at the points.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tsne_init._forces import fourier, splines
from tsne_init._forces.kernel import Kernel
from tsne_init._util import devices

MAX_NODE_SPACING = 0.6  # in kernel widths; a coarser grid lowers the embedding's quality
QUANTILE_SAMPLE_SIZE = 256
OUTLIER_MARGIN = 50


class BoundingBox(NamedTuple):
    """The corners (n_components, 1) of a box around all points except far outliers."""

    low: jax.Array
    high: jax.Array

    @classmethod
    def from_points(cls, y: jax.Array, n_samples: jax.Array | int) -> "BoundingBox":
        """Returns the box, with quantiles estimated from the first `n_samples` points.

        An outlier lies beyond the 2% or 98% quantile by their distance plus `OUTLIER_MARGIN`.
        """
        fractions = np.random.default_rng(0).random(QUANTILE_SAMPLE_SIZE, np.float32)
        sample = jnp.sort(y.take((fractions * n_samples).astype(np.int32), 1, mode="clip"), axis=1)
        trimmed_count = QUANTILE_SAMPLE_SIZE // 50
        low, high = sample[:, trimmed_count, None], sample[:, -1 - trimmed_count, None]
        margin = (high - low).max() + OUTLIER_MARGIN
        is_inlier = ((low - margin <= y) & (y <= high + margin)).all(0)
        bounds = jnp.where(is_inlier, jnp.concatenate([-y, y]), -jnp.inf).max(1, keepdims=True)
        return cls(-bounds[: len(y)], bounds[len(y) :])

    @property
    def span(self) -> jax.Array:
        return jnp.maximum((self.high - self.low).max(), 1e-12)

    def select_grid_index(self, sizes: Sequence[int]) -> jax.Array:
        """Returns the index of the first grid that is fine enough, or else of the last."""
        max_spans = MAX_NODE_SPACING * _count_intervals(np.array(sizes[:-1], np.float32))
        return (self.span > max_spans).sum(dtype=jnp.int32)


def compute_repulsion(
    y: jax.Array, box: BoundingBox, size: int, kernel: Kernel, mesh: Mesh | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns Σ_j w u (y_i − y_j), shaped like y, and Z, with `size` nodes along half an axis."""
    (low, high), span = box, box.span
    spacing = span / _count_intervals(size)
    # In a tiny embedding w is nearly constant. Subtracting its value at the span, `min_similarity`,
    # preserves the significant digits.
    max_energy = kernel.compute_energy(span**2)

    def compute_shifted_kernel(squared_node_distances: np.ndarray) -> jax.Array:
        """Returns w / min_similarity − 1."""
        squared_distances = spacing**2 * squared_node_distances
        if kernel.power == 1:
            return (span**2 - squared_distances) / (kernel.width + squared_distances)
        return jnp.expm1(max_energy - kernel.compute_energy(squared_distances))

    y = devices.shard_rows(y, mesh, axis=1)
    is_inside = ((low <= y) & (y <= high)).all(0)
    offsets = (y - low) - (high - low) / 2  # a rounded center could put points outside the grid
    positions = jnp.where(is_inside, offsets, 0) / spacing
    charges = is_inside.astype(y.dtype)
    density = devices.replicate_arrays(splines.scatter_to_grid(positions, charges, size), mesh)
    potential = fourier.convolve(density, compute_shifted_kernel, splines.compute_response)
    values, slopes = splines.interpolate_grid(potential, positions)
    min_similarity, count = jnp.exp(-max_energy), charges.sum()
    force = -2 / kernel.gradient_factor * min_similarity / spacing * slopes
    z = min_similarity * (values * charges).sum() + count * (min_similarity * count - 1)

    # For an outlier, all other points act as one charge at the center.
    base = kernel.compute_base(sum(jnp.square(component) for component in offsets))
    return jnp.where(is_inside, force, count * base * kernel.compute_similarity(base) * offsets), z


def _count_intervals(size: "int | np.ndarray") -> "float | np.ndarray":
    return 2 * (size - splines.MARGIN)
