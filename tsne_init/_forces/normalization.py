"""The normalization Z of Q, as a differentiable function of the embedding."""

import functools

import jax
from jax import lax

from tsne_init._forces import grid, pairs
from tsne_init._forces.kernel import Kernel


def compute_normalization(y: jax.Array, kernel: Kernel, grid_sizes: tuple[int, ...]) -> jax.Array:
    """Returns Z from the smallest sufficient grid; without `grid_sizes`, from all pairs."""
    if grid_sizes:
        return _compute_grid_normalization(y, kernel, grid_sizes)
    return pairs.compute_normalization(y, kernel)


def _compute_grid_repulsion(
    y: jax.Array, kernel: Kernel, grid_sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    box = grid.BoundingBox.from_points(y, y.shape[1])
    branches = [
        functools.partial(grid.compute_repulsion, size=size, kernel=kernel) for size in grid_sizes
    ]
    return lax.switch(box.select_grid_index(grid_sizes), branches, y, box)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _compute_grid_normalization(
    y: jax.Array, kernel: Kernel, grid_sizes: tuple[int, ...]
) -> jax.Array:
    return _compute_grid_repulsion(y, kernel, grid_sizes)[1]


@_compute_grid_normalization.defjvp
def _compute_grid_normalization_jvp(
    kernel: Kernel,
    grid_sizes: tuple[int, ...],
    primals: tuple[jax.Array],
    tangents: tuple[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    force, z = _compute_grid_repulsion(primals[0], kernel, grid_sizes)
    return z, -kernel.gradient_factor * (force * tangents[0]).sum()
