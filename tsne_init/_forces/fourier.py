"""Convolution with a radial kernel, by matrix products with a nonuniform Fourier basis.

A grid in d dimensions has the shape (2^d, size, …, size): a stack of orthants, whose nodes lie at
−1.5, −0.5, 0.5, … from the center along each axis. A Hadamard transform over the orthants splits
the grid into parts that are even or odd along each axis, which need only cosines or sines there.
The frequencies are densest near 0, where the kernel's long tail lies, so no zero padding is needed.

XLA's FFT takes 2 to 4 times as long, and on a CPU its rounding depends on the calling thread.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import interpolate, linalg

MAX_KERNEL_SAMPLES = 48  # along an axis


class FourierBasis(NamedTuple):
    """The constant tables for one axis."""

    frequencies: np.ndarray  # (n_frequencies,), in radians per node
    values: np.ndarray  # (2, size, n_frequencies): the cosines and the sines at the nodes
    distances: np.ndarray  # (n_distances,), in nodes, at which the kernel is sampled
    fit_matrix: np.ndarray  # (n_distances, n_frequencies): from samples to cosine coefficients


def convolve(
    grid: jax.Array,
    kernel_fn: Callable[[np.ndarray], jax.Array],
    response_fn: Callable[[np.ndarray], np.ndarray],
) -> jax.Array:
    """Returns `grid` convolved with a kernel, and deconvolved by a frequency response.

    Args:
      grid: (2^d, size, …, size).
      kernel_fn: the kernel as a function of squared distances, in nodes. It must be smooth.
      response_fn: the factor to divide out along each axis, as a function of the frequency.
    """
    ndim, basis = grid.ndim - 1, _make_basis(grid.shape[1])
    squared_distances = functools.reduce(np.add.outer, [basis.distances**2] * ndim)
    samples = kernel_fn(squared_distances.astype(grid.dtype))
    fit_matrix = basis.fit_matrix[None] / response_fn(basis.frequencies)
    kernel_spectrum = _transform_axes([fit_matrix] * ndim, samples[None])
    matrices = basis.values[np.indices((2,) * ndim).reshape(ndim, -1)]
    spectrum = kernel_spectrum * _transform_axes(matrices, _apply_hadamard(grid))
    return _apply_hadamard(_transform_axes(matrices.mT, spectrum))


@functools.cache
def _make_basis(size: int) -> FourierBasis:
    width = 2 * size
    # The frequencies are spaced for a period of 4 widths near 0, and of just over one width near π.
    # That fits a kernel's slopes to 2e-4, at any node spacing up to 0.6 kernel widths.
    candidates = np.pi * np.linspace(0, 1, 4096) ** 2
    cumulative = (width * candidates + 16 * np.arcsinh(3 * width * candidates / 16)) / (2 * np.pi)
    count = int(cumulative[-1]) + 1
    quantiles = (np.arange(count) + 0.5) / count
    frequencies = np.interp(quantiles, cumulative / cumulative[-1], candidates)
    angles = np.outer(np.arange(size) - 1.5, frequencies)

    distances = np.unique(np.geomspace(1, width, MAX_KERNEL_SAMPLES).round()) - 1
    spline = interpolate.make_interp_spline(np.arcsinh(distances), np.eye(len(distances)), k=7)
    cosines = np.cos(np.outer(frequencies, np.arange(width)))
    fit = np.linalg.solve(cosines @ cosines.T, cosines @ spline(np.arcsinh(np.arange(width))))
    return FourierBasis(frequencies, np.stack([np.cos(angles), np.sin(angles)]), distances, fit.T)


def _apply_hadamard(grid: jax.Array) -> jax.Array:
    """Maps orthants to even and odd parts, or back."""
    return jnp.tensordot(linalg.hadamard(len(grid), grid.dtype), grid, 1, precision="highest")


def _transform_axes(matrices: Iterable[np.ndarray], grids: jax.Array) -> jax.Array:
    """Multiplies axis i + 1 of `grids` by `matrices[i]`, which has one matrix for each grid."""
    for matrix in matrices:  # each product moves the transformed axis to the end
        count, length, *other_lengths = grids.shape
        lines = grids.reshape(count, length, -1)
        product = jnp.einsum("gxl,gxf->glf", lines, matrix.astype(lines.dtype), precision="highest")
        grids = product.reshape(count, *other_lengths, -1)
    return grids
