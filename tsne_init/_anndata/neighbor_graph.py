"""Builds P from the graph that `scanpy.pp.neighbors` stored."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from tsne_init._affinity.affinities import Affinities, convert_graph
from tsne_init._affinity.perplexity import NEIGHBORS_PER_PERPLEXITY
from tsne_init._search import graphs
from tsne_init._search.index import NeighborIndex
from tsne_init._search.space import MetricSpace
from tsne_init._util import inputs
from tsne_init._util.inputs import Matrix


def read_graph(adata: Any, neighbors_key: str) -> sparse.csr_array:
    default_key = "distances" if neighbors_key == "neighbors" else f"{neighbors_key}_distances"
    key = adata.uns.get(neighbors_key, {}).get("distances_key", default_key)
    if key not in adata.obsp:
        raise ValueError(
            f"neighbors_key={neighbors_key!r} requires adata.obsp[{key!r}]: run "
            "scanpy.pp.neighbors first, or omit neighbors_key"
        )
    return sparse.csr_array(inputs.as_matrix(adata.obsp[key], f"adata.obsp[{key!r}]"))


def build_graph_affinities(
    graph: sparse.csr_array,
    x: Matrix,
    params: Mapping[str, Any],
    perplexity: float | Sequence[float] | None,
) -> Affinities:
    """Returns P for a graph that was computed from `x` with the recorded `params`.

    Subsetting an AnnData deletes edges. Cells that are left with fewer neighbors than the
    perplexity are searched for again in `x`.
    """
    counts = graphs.count_stored_neighbors(graph)
    k = int(np.median(counts))
    if not 0 < counts.min() == counts.max():  # rows of equal length have lost no edges
        k = max(k, min(params.get("n_neighbors", 0), len(counts)) - 1)
    if perplexity is None:
        perplexity = max(k / NEIGHBORS_PER_PERPLEXITY, 1)
    min_count = max(inputs.as_perplexities(perplexity, len(counts)))
    if counts.min() < min_count <= k:
        space = MetricSpace.from_data(
            x, params.get("metric", "euclidean"), params.get("metric_kwds")
        )
        graph = _replace_rows(graph, np.flatnonzero(counts < min_count), space, k)
    return convert_graph(graph, perplexity)


def _replace_rows(
    graph: sparse.csr_array, rows: np.ndarray, space: MetricSpace, k: int
) -> sparse.csr_array:
    """Replaces `rows` by their k nearest neighbors. Each row may have its own unit of distance."""
    neighbors = NeighborIndex(space, k + 1, approximate=False).find_neighbors(space.points[rows])
    entries = graph.tocoo()
    is_kept = ~np.isin(entries.row, rows)
    values = np.concatenate([entries.data[is_kept], np.sqrt(neighbors.squared_distances).ravel()])
    row_indices = np.concatenate([entries.row[is_kept], np.repeat(rows, k + 1)])
    column_indices = np.concatenate([entries.col[is_kept], neighbors.indices.ravel()])
    return sparse.csr_array((values, (row_indices, column_indices)), graph.shape)
