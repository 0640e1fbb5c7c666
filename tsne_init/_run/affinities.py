"""Builds the affinity matrix P from data: neighbor search, then perplexity calibration."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from tsne_init._affinity import joint, on_devices
from tsne_init._affinity.affinities import Affinities, convert_graph, wrap_matrix
from tsne_init._affinity.perplexity import count_neighbors
from tsne_init._descent import plan
from tsne_init._descent.settings import Method
from tsne_init._search.dispatch import find_self_neighbors
from tsne_init._search.neighbors import SearchMethod
from tsne_init._search.space import Metric, MetricSpace
from tsne_init._util import devices, inputs
from tsne_init._util.inputs import Matrix

MAX_EDGE_COUNT = 2**29
MAX_EDGE_COUNT_ON_MESH = 2**30  # P has up to twice as many entries, which int32 can still index
PEAK_BYTES_PER_EDGE = 50


def build_affinities(
    x: Matrix,
    perplexity: float | Sequence[float],
    metric: Metric,
    metric_params: dict[str, Any] | None,
    method: Method,
    mesh: Mesh | None,
) -> tuple[Affinities, plan.Search]:
    """Returns P for the validated data `x`, and the search method that found its neighbors."""
    source = {"metric": metric, "metric_params": metric_params, "perplexity": perplexity}
    n_samples = x.shape[0]
    perplexities = inputs.as_perplexities(perplexity, n_samples)
    edge_count = n_samples * count_neighbors(perplexities, n_samples - 1)
    max_edge_count = MAX_EDGE_COUNT if devices.count_devices(mesh) == 1 else MAX_EDGE_COUNT_ON_MESH
    search: plan.Search
    if method == "exact":
        inputs.check_dense_fits(n_samples)
        space = MetricSpace.from_data(x, metric, metric_params)
        matrix = joint.compute_dense_joint(space, perplexities)
        p, search = Affinities(n_samples, matrix, recall=np.float32(1)), "exact"
    elif edge_count > max_edge_count:
        raise ValueError(
            f"n_samples × 3 × perplexity must be at most {max_edge_count:,}, got "
            f"n_samples={n_samples:,} and perplexity={max(perplexities):g}, which would take "
            f"{PEAK_BYTES_PER_EDGE * edge_count / 1e9:,.0f} GB of memory"
        )
    elif metric == "precomputed" and sparse.issparse(x):
        p, search = convert_graph(x, perplexities), "given"
    else:
        space = MetricSpace.from_data(x, metric, metric_params)
        p, search = build_sparse_affinities(space, perplexities, mesh)
    return dataclasses.replace(p, source=source), search


def build_sparse_affinities(
    space: MetricSpace, perplexities: tuple[float, ...], mesh: Mesh | None
) -> tuple[Affinities, SearchMethod]:
    """Returns P over the nearest neighbors in `space`, and the search method that found them."""
    n_samples = space.points.shape[0]
    k = count_neighbors(perplexities, n_samples - 1)
    requested_method: Any = plan.choose_search(space, k, mesh)
    neighbors, recall, method = find_self_neighbors(space, k, requested_method, mesh)
    if method != "devices":
        p = wrap_matrix(joint.compute_sparse_joint(neighbors, perplexities))
    elif mesh is None:
        padded_size = plan.compute_padded_size(n_samples)
        p = on_devices.compute_sparse_joint(neighbors, n_samples, perplexities, padded_size)
    else:  # the result holds all of P on each host
        p = on_devices.compute_sparse_joint(neighbors, n_samples, perplexities, mesh=mesh)
        p = devices.fetch_arrays(p)
    return dataclasses.replace(p, recall=np.float32(recall)), method
