"""Nearest-neighbor search on accelerators and meshes: exact, or with an inverted file if large."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from tsne_init._search import device_distances, device_index
from tsne_init._search.device_distances import BLOCK_ENTRIES
from tsne_init._search.neighbors import Neighbors, SearchResult
from tsne_init._search.space import MetricSpace
from tsne_init._util import devices, progress

# Up to here, the exact search takes less time than compiling the approximate one.
MAX_EXACT_POINTS = 100_000
CALIBRATION_SAMPLE_SIZE = 512  # points whose exact neighbors are computed
MIN_DIFFERENCE_BLOCK_SIZE = 8  # rows


def find_self_neighbors(space: MetricSpace, k: int, mesh: Mesh | None) -> SearchResult:
    """Returns the neighbors of every point, excluding itself, as arrays on the devices.

    With a mesh the arrays are sharded by row, and may end with padding rows.
    """
    n_points, metric = len(space.points), str(space.metric)
    points, result = devices.put_array(space.points, mesh), None
    with devices.enter_mesh(mesh):
        if n_points > MAX_EXACT_POINTS:
            sample = np.random.default_rng(0).choice(n_points, CALIBRATION_SAMPLE_SIZE, False)
            exact_indices = _search_exactly(points, sample, k, metric, mesh).indices
            exact_indices = devices.fetch_arrays(exact_indices)[: len(sample)]
            result = device_index.search_approximately(space, points, sample, exact_indices, mesh)
        neighbors, recall = result or (
            _search_exactly(points, np.arange(n_points), k, metric, mesh),
            1.0,
        )
    progress.update_bar(progress.SEARCH_WEIGHT, "neighbors")
    return SearchResult(neighbors, recall, "devices")


def _search_exactly(
    points: jax.Array, rows: np.ndarray, k: int, metric: str, mesh: Mesh | None
) -> Neighbors:
    padded_rows = np.pad(rows, (0, -len(rows) % devices.count_devices(mesh)), "edge")
    arrays = points, devices.put_array(padded_rows.astype(np.int32), mesh, split=True)
    neighbors, is_resolved = search_rows(*arrays, k, metric, mesh, metric == "manhattan")
    return neighbors if is_resolved else search_rows(*arrays, k, metric, mesh, True)[0]


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def search_rows(
    points: jax.Array,
    rows: jax.Array,
    k: int,
    metric: str,
    mesh: Mesh | None,
    use_differences: bool,
) -> tuple[Neighbors, jax.Array]:
    """Returns the exact neighbors of `points[rows]`, and whether float32 resolved all of them."""
    max_block_size = get_max_block_size(points, k, use_differences)

    def search_shard(points: jax.Array, rows: jax.Array) -> tuple[Neighbors, jax.Array]:
        def search_part(rows: jax.Array) -> tuple[Neighbors, jax.Array]:
            return search_block(points, points[rows], rows, k, metric, use_differences)

        return devices.map_row_blocks(search_part, rows, max_block_size)

    neighbors, is_resolved = devices.map_shards(search_shard, points, rows, mesh)
    return neighbors, devices.replicate_arrays(use_differences | is_resolved.all(), mesh)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def search_block(
    points: jax.Array,
    queries: jax.Array,
    excluded: jax.Array,
    k: int,
    metric: str,
    use_differences: bool,
) -> tuple[Neighbors, jax.Array]:
    """Returns the exact neighbors of `queries` (m, n_features), and a mask of the resolved ones.

    `excluded` (m,) is the index of a point that each query skips, or -1.
    """
    block = device_distances.compute_block(queries, points, metric, use_differences)
    block = jnp.where(excluded[:, None] == lax.iota(np.int32, len(points)), jnp.inf, block)
    _, indices = device_distances.select_smallest(block, k)
    return device_distances.measure_neighbors(points, queries, indices, 0, metric)


def get_max_block_size(points: jax.Array, k: int, use_differences: bool) -> int:
    """Returns the number of queries that `search_block` can take within `BLOCK_ENTRIES`."""
    if use_differences:  # a CPU materializes all differences of a block
        return max(BLOCK_ENTRIES // points.size, MIN_DIFFERENCE_BLOCK_SIZE)
    return max(BLOCK_ENTRIES // max(len(points), k * points.shape[1]), 1)
