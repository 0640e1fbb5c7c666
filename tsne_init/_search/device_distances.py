"""Distance blocks and top-k selection in JAX, for the exact and the approximate device search."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from tsne_init._search.neighbors import Neighbors
from tsne_init._search.products import RESOLUTION
from tsne_init._util.inputs import Array

BLOCK_ENTRIES = 2**27  # of the largest temporary array, for each device
MIN_GROUP_SIZE = 3  # below it, `select_smallest` gains nothing from grouping


def sum_differences(differences: Array, metric: str) -> Array:
    """Returns reduced distances: Manhattan, or else squared Euclidean. Sums over the last axis."""
    return (abs(differences) if metric == "manhattan" else differences**2).sum(-1)


def compute_block(
    queries: jax.Array, points: jax.Array, metric: str, use_differences: bool
) -> jax.Array:
    """Returns the reduced distances (n_queries, n_points), up to a constant for each query.

    `use_differences` sums coordinate differences, which avoids a matrix product's cancellation.
    """
    if use_differences:
        return sum_differences(queries[:, None] - points, metric)
    return jnp.square(points).sum(1) - 2 * jnp.matmul(queries, points.T, precision="highest")


def select_smallest(block: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the values and the column indices (n_rows, k) of each row's k smallest entries.

    They lie in the k column groups with the smallest minima, so `top_k` never gets a full row.
    """
    group_size = math.isqrt(block.shape[1] // k)
    if group_size < MIN_GROUP_SIZE:
        return _call_top_k(block, k)
    block = jnp.pad(block, [(0, 0), (0, -block.shape[1] % group_size)], constant_values=jnp.inf)
    groups = block.reshape(len(block), -1, group_size)
    _, best_groups = _call_top_k(groups.min(2), k)
    candidates = jnp.take_along_axis(groups, best_groups[..., None], 1, mode="clip")
    values, positions = _call_top_k(candidates.reshape(len(block), -1), k)
    group_indices = jnp.take_along_axis(best_groups, positions // group_size, 1, mode="clip")
    return values, group_size * group_indices + positions % group_size


def _call_top_k(block: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    # On a GPU the unstable `top_k` is one selection kernel, and the stable one a sort.
    values, indices = lax.top_k(-block, k, is_stable=False)
    return -values, indices


def measure_neighbors(
    points: jax.Array, queries: jax.Array, indices: jax.Array, origins: Array, metric: str
) -> tuple[Neighbors, jax.Array]:
    """Recomputes the distances from `queries` (m, n_features) to the points `indices` (m, k).

    Also returns a mask (m,) of the queries that a matrix product around `origins` can resolve.
    """
    distances = sum_differences(queries[:, None] - points[indices], metric)
    radii = distances.max(1, keepdims=True)
    squared = distances if metric == "euclidean" else (distances / jnp.where(radii, radii, 1)) ** 2
    is_resolved = is_resolvable(radii[:, 0], queries - origins)
    return Neighbors(indices, squared, distances.mean(1)), is_resolved


def is_resolvable(radii: Array, offsets: Array) -> Array:
    """Tests if float32 products of `offsets` (m, n_features) resolve the squared `radii` (m,).

    A radius of 0 means that all neighbors are duplicates, so that no point can be nearer.
    """
    return (radii == 0) | (radii >= RESOLUTION * (offsets**2).sum(1))
