"""Coarsens the graph of P into ever fewer groups of samples, and prolongs positions back.

This package uses NumPy, since compiling it would take several times as long as running it. Only
the finest levels of a large P that is on an accelerator are computed there.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from tsne_init._affinity import pruning
from tsne_init._affinity.affinities import Affinities
from tsne_init._affinity.on_devices import is_large_on_accelerator
from tsne_init._descent import plan
from tsne_init._multilevel import on_devices
from tsne_init._util import devices, parallel
from tsne_init._util.inputs import Matrix

MIN_GROUP_COUNT, MAX_GROUP_COUNT, MIN_SAMPLES_PER_GROUP = 16, 500, 4  # for the target count
SMOOTHING_STEPS, SELF_LOOP_WEIGHT = 3, 0.2
PROLONGATION_NOISE = 0.5  # relative to the radius of a group


class Level(NamedTuple):
    graph: sparse.csr_array  # the sum of P between each two nodes
    sizes: np.ndarray  # the number of samples in each node


class Hierarchy:
    """Levels of a graph, in each of which nodes have merged along their heaviest edges.

    Attributes:
      graph: (n_groups, n_groups), the coarsest level. Its nodes are the groups.
      sizes: (n_groups,), the number of samples in each group.
    """

    def __init__(self, p: Affinities) -> None:
        self._p, self._contraction = p, on_devices.contract_graph(p)
        self._groups: np.ndarray
        graph, self._groups = self._contraction or (get_pruned_graph(p), np.arange(p.n))
        self._levels = [Level(graph, np.bincount(self._groups).astype(np.float32))]
        self._parents = []
        target_count = int(np.clip(p.n // MIN_SAMPLES_PER_GROUP, MIN_GROUP_COUNT, MAX_GROUP_COUNT))
        while (parents := _merge_nodes(self._levels[-1], target_count)) is not None:
            graph, sizes = self._levels[-1]
            membership = _make_membership(parents, np.ones_like(sizes)).tocsr()
            to_parents = sparse.csr_array(
                (graph.data, parents[graph.indices], graph.indptr), membership.shape[::-1]
            )
            self._levels.append(Level(membership @ to_parents, membership @ sizes))
            self._parents.append(parents)
            self._groups = parents[self._groups]
        self.graph, self.sizes = self._levels[-1]

    def compute_group_means(self, x: Matrix) -> Matrix:
        """Returns the mean (n_groups, n_features) of `x` in each group, in float64."""
        weights = _make_membership(self._groups, 1 / self.sizes[self._groups].astype(np.float64))
        if sparse.issparse(x):
            return sparse.csr_array(weights @ x)
        batches = parallel.make_slices(len(x), max(2**21 // x.shape[1], len(self.sizes)))
        return sum(weights[:, rows] @ x[rows].astype(np.float64) for rows in batches)

    def prolong_positions(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the samples' positions, from those of the groups at a standard deviation of 1."""

        def scatter_children(y: np.ndarray, sizes: np.ndarray, parents: np.ndarray) -> np.ndarray:
            radii = np.sqrt(sizes / len(self._groups))[parents, None]
            noise = rng.standard_normal((len(parents), y.shape[1]), np.float32)
            return y[parents] + PROLONGATION_NOISE * radii * noise

        sizes = self.sizes
        for level, parents in zip(self._levels[-2::-1], self._parents[::-1], strict=True):
            y = smooth_positions(level.graph, scatter_children(y, sizes, parents))
            sizes = level.sizes
        if self._contraction is None:
            return y
        y = scatter_children(y, sizes, self._contraction.groups)
        return on_devices.smooth_positions(self._p, y, SELF_LOOP_WEIGHT, on_devices.SMOOTHING_STEPS)


def get_pruned_graph(p: Affinities) -> sparse.csr_array:
    return pruning.prune_edges(devices.fetch_arrays(p), plan.look_up_size(plan.KEPT_MASS, p.n))


def smooth_samples(p: Affinities, y: np.ndarray) -> np.ndarray:
    """Returns `smooth_positions` on the graph of P, without copying a large P to the host."""
    if is_large_on_accelerator(p):
        return on_devices.smooth_positions(p, y, SELF_LOOP_WEIGHT, SMOOTHING_STEPS)
    return smooth_positions(get_pruned_graph(p), y)


def smooth_positions(graph: sparse.csr_array, y: np.ndarray) -> np.ndarray:
    """Replaces each row of y by a weighted mean of its neighbors and itself, a few times."""
    degrees = graph.sum(1)[:, None]
    self_weights = SELF_LOOP_WEIGHT * degrees + (degrees == 0)
    for _ in range(SMOOTHING_STEPS):
        y = (graph @ y + self_weights * y) / (degrees + self_weights)
    return y


def _merge_nodes(level: Level, target_count: int) -> np.ndarray | None:
    """Returns each node's parent in the next level, or None near `target_count` nodes."""
    graph, sizes = level
    n, edge_counts = len(sizes), np.diff(graph.indptr)
    rows = np.repeat(np.arange(n, dtype=np.int32), edge_counts)
    # Edges to hubs and to large groups are discounted, which keeps the group sizes even.
    discounts = sizes if sizes.max() > 1 else np.sqrt(graph.sum(1)) + 1e-30
    weights = graph.data / discounts[graph.indices] * (rows != graph.indices)
    max_weights, partners = np.zeros(n, weights.dtype), np.arange(n)
    max_weights[edge_counts > 0] = np.maximum.reduceat(weights, graph.indptr[:-1][edge_counts > 0])
    excess_count = np.count_nonzero(max_weights) - target_count
    if excess_count <= target_count // 10:
        return None
    heaviest = np.flatnonzero(weights == np.where(max_weights > 0, max_weights, -1)[rows])
    partners[rows[heaviest]] = graph.indices[heaviest]
    # Two nodes that choose each other make one merge, so more nodes choose than must disappear.
    deferred = np.argsort(-max_weights / sizes**2, kind="stable")[excess_count * 5 // 4 :]
    partners[deferred] = deferred
    merges = sparse.csr_array((np.ones(n), partners, np.arange(n + 1)), (n, n))
    return csgraph.connected_components(merges, directed=False)[1]


def _make_membership(groups: np.ndarray, weights: np.ndarray) -> sparse.csc_array:
    """Returns the matrix (n_groups, n_nodes) that has each node's weight in its group's row."""
    return sparse.csc_array((weights, groups, np.arange(len(groups) + 1, dtype=np.int32)))
