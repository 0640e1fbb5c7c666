"""Approximate search on devices, with an inverted file whose shapes depend only on the input's.

k-means partitions the points into cells, and each cell is cut into blocks of queries. A block ranks
the cells, and searches their members in rounds of a fixed size. The number of rounds is a traced
argument, which is raised until a sample of the points reaches `TARGET_RECALL`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from tsne_init._search import device_distances
from tsne_init._search.device_distances import BLOCK_ENTRIES
from tsne_init._search.index import RECALL_MARGIN, TARGET_RECALL
from tsne_init._search.neighbors import Neighbors
from tsne_init._search.space import MetricSpace
from tsne_init._util import devices

CELL_COUNT_FACTOR = 4  # cells for each unit of √n_points
TRAINING_POINTS_PER_CELL, KMEANS_ITERATIONS = 32, 6
QUERY_BLOCK_SIZE = 64
SHORTLIST_SIZE = 1024  # cells that are compared with each query
ROUND_SIZE = 4096  # candidates; at least 2k
ROUND_GROWTH = 1.3  # between two trials of the calibration
MAX_CANDIDATE_FRACTION = 0.5  # of all points; beyond it, the exact search is faster
RADIUS_TOLERANCE = 1e-5  # a neighbor within this of the exact radius is a tie


class InvertedFile(NamedTuple):
    centroids: jax.Array  # (cell_count, n_features)
    labels: jax.Array  # (n_points,): the cell of each point
    members: jax.Array  # (n_points,): the points, sorted by cell
    offsets: jax.Array  # (cell_count + 1,): where each cell starts in `members`


class SearchOptions(NamedTuple):
    """The static arguments of the search."""

    k: int
    metric: str
    use_differences: bool
    mesh: Mesh | None


def search_approximately(
    space: MetricSpace,
    points: jax.Array,
    sample: np.ndarray,
    exact_indices: np.ndarray,
    mesh: Mesh | None,
) -> tuple[Neighbors, float] | None:
    """Returns all points' neighbors and their recall, or None if an exact search is faster.

    Args:
      space: The points on the host.
      points: `space.points` on the devices.
      sample: (sample_size,), the points on which the recall is measured.
      exact_indices: (sample_size, k), their exact neighbors.
      mesh: The devices, which share the query blocks.
    """
    n_points, metric = len(points), str(space.metric)

    def measure_sample(indices: np.ndarray) -> np.ndarray:
        differences = space.points[sample, None] - space.points[indices]
        return device_distances.sum_differences(differences, metric)

    index = build_inverted_file(points, mesh)
    centroids, labels, members, offsets = devices.fetch_arrays(index)
    radii = measure_sample(exact_indices).max(1)
    sample_offsets = space.points[sample] - centroids[labels[sample]]
    is_resolved = device_distances.is_resolvable(radii, sample_offsets).all()
    use_differences = metric == "manhattan" or not is_resolved
    options = SearchOptions(exact_indices.shape[1], metric, use_differences, mesh)
    all_blocks = _list_blocks(offsets)
    device_sample = devices.put_array(sample.astype(np.int32), mesh)

    def run_search(blocks: np.ndarray, round_count: int, options: SearchOptions) -> tuple:
        batches, batch_count = _pack_blocks(blocks, index, options)
        counts = np.int32(batch_count), np.int32(round_count)
        indices, found = search_batches(points, index, batches, device_sample, *counts, options)
        distances = measure_sample(devices.fetch_arrays(found))
        return indices, (distances <= radii[:, None] * (1 + RADIUS_TOLERANCE)).mean(1)

    positions = np.flatnonzero(np.isin(members, sample, kind="table"))
    sample_blocks = all_blocks[np.unique(all_blocks[:, 1].searchsorted(positions, "right") - 1)]
    round_count = 1
    while True:
        if round_count * _get_round_size(options.k) > MAX_CANDIDATE_FRACTION * n_points:
            return None
        recalls = run_search(sample_blocks, round_count, options)[1]
        if recalls.mean() - RECALL_MARGIN * recalls.std() / len(sample) ** 0.5 >= TARGET_RECALL:
            break
        round_count = math.ceil(ROUND_GROWTH * round_count)

    while True:
        indices, recalls = run_search(all_blocks, round_count, options)
        neighbors, is_resolved = _measure_all(points, index, indices, metric, mesh)
        if options.use_differences or is_resolved:
            return neighbors, float(recalls.mean())
        options = options._replace(use_differences=True)


def build_inverted_file(points: jax.Array, mesh: Mesh | None) -> InvertedFile:
    n_points = len(points)
    cell_count = min(CELL_COUNT_FACTOR * math.isqrt(n_points), n_points)
    training_size = min(TRAINING_POINTS_PER_CELL * cell_count, n_points)
    training_rows = np.random.default_rng(1).choice(n_points, training_size, replace=False)
    training_rows = training_rows.astype(np.int32)
    return run_kmeans(points, devices.put_array(training_rows, mesh), cell_count, mesh)


@functools.partial(jax.jit, static_argnums=(2, 3))
def run_kmeans(
    points: jax.Array, training_rows: jax.Array, cell_count: int, mesh: Mesh | None
) -> InvertedFile:
    """Runs Lloyd's algorithm on `points[training_rows]`, and then assigns all points."""

    def assign_shard(arrays: tuple[jax.Array, jax.Array], rows: jax.Array) -> jax.Array:
        points, centroids = arrays
        return devices.map_row_blocks(
            lambda rows: _compute_centroid_distances(points[rows], centroids).argmin(1),
            rows,
            BLOCK_ENTRIES // max(centroids.shape),
        )

    def assign_cells(rows: jax.Array, centroids: jax.Array) -> jax.Array:
        padded_rows = jnp.pad(rows, (0, -len(rows) % devices.count_devices(mesh)))
        labels = devices.map_shards(assign_shard, (points, centroids), padded_rows, mesh)
        return devices.replicate_arrays(labels, mesh)[: len(rows)].astype(np.int32)

    def update_centroids(_: jax.Array, centroids: jax.Array) -> jax.Array:
        with_ones = jnp.pad(points[training_rows], [(0, 0), (0, 1)], constant_values=1)
        sums = jax.ops.segment_sum(with_ones, assign_cells(training_rows, centroids), cell_count)
        return jnp.where(sums[:, -1:] > 0, sums[:, :-1] / jnp.maximum(sums[:, -1:], 1), centroids)

    initial_centroids = points[training_rows[:cell_count]]
    centroids = lax.fori_loop(0, KMEANS_ITERATIONS, update_centroids, initial_centroids)
    labels = assign_cells(rows := lax.iota(np.int32, len(points)), centroids)
    sorted_labels, members = lax.sort_key_val(labels, rows)
    offsets = jnp.searchsorted(sorted_labels, lax.iota(np.int32, cell_count + 1))
    return devices.replicate_arrays(InvertedFile(centroids, labels, members, offsets), mesh)


def _compute_centroid_distances(queries: jax.Array, centroids: jax.Array) -> jax.Array:
    return device_distances.compute_block(queries, centroids, "euclidean", use_differences=False)


def _get_round_size(k: int) -> int:
    return max(ROUND_SIZE, 2 * k)


def _list_blocks(offsets: np.ndarray) -> np.ndarray:
    """Returns the query blocks (block_count, 3): the cell, the offset in `members`, the size."""
    block_counts = -(-np.diff(offsets) // QUERY_BLOCK_SIZE)
    cells = np.repeat(np.arange(len(block_counts)), block_counts)
    ranks = np.arange(len(cells)) - cells.searchsorted(cells)
    starts = offsets[cells] + QUERY_BLOCK_SIZE * ranks
    return np.stack([cells, starts, np.minimum(offsets[cells + 1] - starts, QUERY_BLOCK_SIZE)], 1)


def _pack_blocks(
    blocks: np.ndarray, index: InvertedFile, options: SearchOptions
) -> tuple[jax.Array, int]:
    """Deals `blocks` to the devices, in batches that are padded to a fixed shape with empty blocks.

    Returns:
      The batches (device_count × max_batch_count, batch_size, 3), and how many each device uses.
    """
    (cell_count, n_features), device_count = (
        index.centroids.shape,
        devices.count_devices(options.mesh),
    )
    max_block_count = len(index.members) // QUERY_BLOCK_SIZE + cell_count
    round_size = _get_round_size(options.k)
    entries_per_block = max(round_size * QUERY_BLOCK_SIZE, max(round_size, cell_count) * n_features)
    if options.use_differences:  # a CPU materializes all differences of a batch
        entries_per_block = max(entries_per_block, round_size * QUERY_BLOCK_SIZE * n_features)
    batch_size = max(BLOCK_ENTRIES // entries_per_block, 1)
    batch_size = min(batch_size, -(-max_block_count // device_count))
    step_size = device_count * batch_size
    batches = np.zeros((-(-max_block_count // step_size), device_count, batch_size, 3), np.int32)
    batches.reshape(-1, 3)[: len(blocks)] = blocks
    by_device = batches.swapaxes(0, 1).reshape(-1, batch_size, 3)
    return devices.put_array(by_device, options.mesh, split=True), -(-len(blocks) // step_size)


@functools.partial(jax.jit, static_argnums=6)
def search_batches(
    points: jax.Array,
    index: InvertedFile,
    batches: jax.Array,
    sample: jax.Array,
    batch_count: jax.Array,
    round_count: jax.Array,
    options: SearchOptions,
) -> tuple[jax.Array, jax.Array]:
    """Returns neighbor indices for all points (0 outside the batches), and those of `sample`."""
    mesh = options.mesh
    row_count = len(points) + -len(points) % devices.count_devices(mesh)

    def search_shard(arguments: tuple, batches: jax.Array) -> jax.Array:
        points, index, batch_count, round_count = arguments
        search_batch = jax.vmap(
            functools.partial(_search_block, points, index, round_count, options)
        )

        def add_batch(batch_index: jax.Array, indices: jax.Array) -> jax.Array:
            rows, found = search_batch(batches[batch_index])
            return indices.at[rows].set(found, mode="drop", wrap_negative_indices=False)

        zeros = jnp.zeros((row_count, options.k), np.int32)
        indices = lax.fori_loop(0, batch_count, add_batch, zeros)
        return indices if mesh is None else lax.psum_scatter(indices, mesh.axis_names, tiled=True)

    arguments = points, index, batch_count, round_count
    indices = devices.map_shards(search_shard, arguments, batches, mesh)
    return indices, devices.replicate_arrays(indices[sample], mesh)


def _search_block(
    points: jax.Array,
    index: InvertedFile,
    round_count: jax.Array,
    options: SearchOptions,
    block: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the block's rows (QUERY_BLOCK_SIZE,), padded with -1, and their neighbors."""
    (cell, start, size), (k, metric, use_differences, _) = block, options
    lanes, round_size = lax.iota(np.int32, QUERY_BLOCK_SIZE), _get_round_size(k)
    rows = index.members[start + jnp.clip(size - 1, 0, lanes)]
    # Products cancel least around the cell's centroid. Differences are exact without an origin.
    centroid = index.centroids[cell]
    origin = 0 if use_differences else centroid

    centroid_distances = jnp.square(index.centroids - centroid).sum(1).at[cell].set(-1)
    ranking = jnp.argsort(centroid_distances).astype(np.int32)
    # Rank the nearest cells again, by how close any query comes to preferring them to its own.
    shortlist = ranking[1:SHORTLIST_SIZE]
    margins = _compute_centroid_distances(
        points[rows] - centroid, index.centroids[shortlist] - centroid
    )
    ranking = ranking.at[1:SHORTLIST_SIZE].set(shortlist[jnp.argsort(margins.min(0))])
    cell_ends = index.offsets[ranking + 1]
    cumulative_sizes = jnp.cumsum(cell_ends - index.offsets[ranking])

    def search_round(round_index: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple:
        positions = round_index * round_size + lax.iota(np.int32, round_size)
        ranks = jnp.searchsorted(cumulative_sizes, positions, "right", method="scan_unrolled")
        candidates = index.members[(cell_ends - cumulative_sizes)[ranks] + positions]
        distances = device_distances.compute_block(
            points[rows] - origin, points[candidates] - origin, metric, use_differences
        )
        distances = jnp.where(candidates == rows[:, None], jnp.inf, distances)
        values, columns = device_distances.select_smallest(jnp.hstack([distances, best[0]]), k)
        previous = jnp.take_along_axis(best[1], columns - round_size, 1, mode="clip")
        return values, jnp.where(columns < round_size, candidates[columns], previous)

    shape = QUERY_BLOCK_SIZE, k
    initial = jnp.full(shape, jnp.inf, points.dtype), jnp.zeros(shape, np.int32)
    _, indices = lax.fori_loop(np.int32(0), round_count, search_round, initial)
    return jnp.where(lanes < size, rows, -1), indices


@functools.partial(jax.jit, static_argnums=(3, 4))
def _measure_all(
    points: jax.Array, index: InvertedFile, indices: jax.Array, metric: str, mesh: Mesh | None
) -> tuple[Neighbors, jax.Array]:
    """Returns the neighbors with their distances, and whether float32 resolved all of them."""

    def measure_shard(arguments: tuple[jax.Array, InvertedFile], shard: tuple) -> tuple:
        points, index = arguments

        def measure_block(block: tuple[jax.Array, jax.Array]) -> tuple[Neighbors, jax.Array]:
            rows, indices = block
            origins = index.centroids[index.labels[rows]]
            return device_distances.measure_neighbors(
                points, points[rows], indices, origins, metric
            )

        max_block_size = BLOCK_ENTRIES // (indices.shape[1] * points.shape[1])
        return devices.map_row_blocks(measure_block, shard, max_block_size)

    rows = lax.iota(np.int32, len(indices))
    neighbors, is_resolved = devices.map_shards(
        measure_shard, (points, index), (rows, indices), mesh
    )
    return neighbors, devices.replicate_arrays((is_resolved | (rows >= len(points))).all(), mesh)
