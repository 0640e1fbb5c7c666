"""Transfers between points and the nodes of a grid, by quadratic B-splines.

`fourier` describes the grid's layout. Positions (d, n_samples) are measured in nodes from its
center, and must stay below `size − MARGIN` in absolute value.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MARGIN = 4.01
BLUR = 0.18  # 1/6 is exact at low frequencies; slightly more reduces the error at high ones


def scatter_to_grid(positions: jax.Array, charges: jax.Array, size: int) -> jax.Array:
    """Returns a grid on which each point's charge is distributed over 3^d nodes."""
    ndim = len(positions)
    corners, axis_weights = _locate_points(positions)
    node_weights = charges
    for axis, weights in enumerate(axis_weights):
        node_weights = node_weights[..., None] * jnp.stack(weights, 1).reshape(-1, *[1] * axis, 3)
    zeros = jnp.zeros((2**ndim, *[size] * ndim), positions.dtype)
    corners += np.array([0] + [1] * ndim, np.int32)

    def scatter_windows() -> jax.Array:
        dimensions = lax.ScatterDimensionNumbers(*_get_window_dimensions(ndim))
        return lax.scatter_add(zeros, corners, node_weights, dimensions, mode="clip")

    def scatter_nodes() -> jax.Array:
        indices = _compute_flat_indices(corners, 3, size)
        return zeros.ravel().at[indices].add(node_weights, mode="clip").reshape(zeros.shape)

    return lax.platform_dependent(cpu=scatter_windows, default=scatter_nodes)


def interpolate_grid(grid: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the grid's values (n_samples,) and slopes (d, n_samples) at the points.

    Slopes are central differences, so a point exerts no force on itself. A central difference is
    nearly the derivative of a slight blur. The other axes and the values get the same blur, which
    `compute_response` includes.
    """
    ndim = len(positions)
    corners, axis_weights = _locate_points(positions)
    dimensions = lax.GatherDimensionNumbers(*_get_window_dimensions(ndim))
    windows = lax.platform_dependent(
        cpu=lambda: lax.gather(grid, corners, dimensions, (1, *[5] * ndim)),
        default=lambda: grid.take(_compute_flat_indices(corners, 5, grid.shape[1]), mode="clip"),
    )
    windows = lax.optimization_barrier(windows)  # or XLA repeats the gather for each tap

    def apply_filters(derivative_axis: int | None) -> jax.Array:
        values: Any = windows
        for axis, weights in enumerate(axis_weights):
            padded = [0, 0, *weights, 0, 0]
            taps = [
                (a - c) / 2 if axis == derivative_axis else b + BLUR * (a + c - 2 * b)
                for a, b, c in (padded[k : k + 3] for k in range(5))
            ]
            values = jnp.transpose(sum(tap * values[:, k].T for k, tap in enumerate(taps)))
        return values

    filtered = [apply_filters(axis) for axis in (None, *range(ndim))]
    values, *slopes = lax.optimization_barrier(filtered)
    return values, jnp.where(positions < 0, -1, 1) * jnp.stack(slopes)


def compute_response(frequencies: np.ndarray) -> np.ndarray:
    """Returns the frequency response of `scatter_to_grid` followed by `interpolate_grid`."""
    return np.sinc(frequencies / (2 * np.pi)) ** 6 * (1 - 4 * BLUR * np.sin(frequencies / 2) ** 2)


def _locate_points(positions: jax.Array) -> tuple[jax.Array, list[list[Any]]]:
    """Finds the window of 5^d nodes around each point.

    Returns:
      The index (n_samples, 1 + d) of its first node, and for each axis the B-spline weights
      (n_samples,) of its three inner nodes.
    """
    nodes = abs(positions).astype(jnp.int32)
    orthants = functools.reduce(lambda bits, row: 2 * bits + (row < 0), positions, jnp.int32(0))
    corners, fractions = lax.optimization_barrier(
        (jnp.stack([orthants, *nodes], 1), abs(positions) - nodes)
    )
    return corners, [[(1 - t) ** 2 / 2, 0.5 + t * (1 - t), t**2 / 2] for t in fractions]


def _get_window_dimensions(ndim: int) -> tuple[tuple[int, ...], ...]:
    return tuple(range(1, ndim + 1)), (0,), tuple(range(ndim + 1))


def _compute_flat_indices(corners: jax.Array, width: int, size: int) -> jax.Array:
    """Returns the flat index of each node of each window. A TPU handles whole windows serially."""
    ndim = corners.shape[1] - 1
    strides = size ** np.arange(ndim, -1, -1, dtype=np.int32)
    offsets = np.tensordot(strides[1:], np.indices((width,) * ndim, np.int32), 1)
    return (corners * strides[None]).sum(1).reshape(-1, *[1] * ndim) + offsets[None]
