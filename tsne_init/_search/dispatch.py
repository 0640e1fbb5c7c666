"""The common interface of the host and device searches."""

from jax.sharding import Mesh

from tsne_init._search import on_devices
from tsne_init._search.index import NeighborIndex
from tsne_init._search.neighbors import SearchMethod, SearchResult
from tsne_init._search.space import MetricSpace


def find_self_neighbors(
    space: MetricSpace, k: int, method: SearchMethod, mesh: Mesh | None = None
) -> SearchResult:
    """Returns the k nearest neighbors of every point of `space`, excluding itself.

    "cells" falls back to "exact" if that is faster. `mesh` applies to "devices" only.
    """
    if method == "devices":
        return on_devices.find_self_neighbors(space, k, mesh)
    index = NeighborIndex(space, k, approximate=method == "cells")
    neighbors = index.find_self_neighbors()
    return SearchResult(neighbors, index.recall, "cells" if index.inverted_file else "exact")
