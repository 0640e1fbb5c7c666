"""Metrics without a fast path, computed by scikit-learn's `pairwise_distances`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from tsne_init._search import products
from tsne_init._util import extras, inputs, parallel
from tsne_init._util.inputs import Matrix

type Metric = str | Callable[[np.ndarray, np.ndarray], float]

NEGATIVE_TOLERANCE = 1e-6  # relative rounding error by which a distance may fall below 0
MAX_DENSIFIED_ENTRIES = 2**22
# Columns in which both samples are zero do not affect these metrics.
ZERO_INVARIANT_METRICS = ("braycurtis", "canberra", "chebyshev", "dice", "minkowski", "sqeuclidean")
CORRELATION_RANK_TOLERANCE = 1e-12


def compute_distances(
    queries: Matrix, points: Matrix, metric: Metric, params: dict[str, Any]
) -> np.ndarray:
    """Returns (n_queries, n_points) distances between two dense or two sparse matrices."""
    if metric == "jaccard" and not params:
        return _compute_jaccard_distances(queries, points)
    if sparse.issparse(points) and metric != "manhattan":
        return _compute_densified_distances(queries, points, metric, params)
    sklearn_metrics = extras.import_optional("sklearn.metrics", "sklearn")
    block = sklearn_metrics.pairwise_distances(queries, points, metric=metric, **params)
    if not (np.isfinite(block).all() and block.min() >= -NEGATIVE_TOLERANCE * max(block.max(), 1)):
        raise ValueError(
            f"metric={metric!r} must return finite, non-negative distances, got values from "
            f"{block.min():.3g} to {block.max():.3g}"
        )
    return np.maximum(block, 0)


def estimate_params(metric: Metric, x: Matrix) -> dict[str, np.ndarray]:
    """Estimates data-dependent parameters once, which scikit-learn would do for each block.

    Constant columns, and for "mahalanobis" all directions without variance, get zero weight.
    """
    if metric not in ("seuclidean", "mahalanobis"):
        return {}
    x = inputs.to_dense(x)
    variances = np.where(np.ptp(x, axis=0) > 0, x.var(0, ddof=1), np.inf)
    if metric == "seuclidean":
        return {"V": variances}
    # Inverting the correlation matrix makes the rank cutoff independent of the columns' units.
    scales = np.outer(variances**-0.5, variances**-0.5)
    correlation = np.cov(x.T) * scales
    return {"VI": scales * np.linalg.pinv(correlation, CORRELATION_RANK_TOLERANCE, hermitian=True)}


def _compute_jaccard_distances(queries: Matrix, points: Matrix) -> np.ndarray:
    """Counts shared non-zeros with one product, so that sparse data stays sparse."""
    queries, points = _drop_shared_empty_columns(queries, points)
    queries, points = ((x != 0).astype(np.float32) for x in (queries, points))
    intersections = inputs.to_dense(points @ queries.T).T.astype(np.float64, order="C")
    unions = queries.sum(1)[:, None] + points.sum(1) - intersections
    return (unions - intersections) / np.maximum(unions, 1)


def _compute_densified_distances(
    queries: sparse.csr_array, points: sparse.csr_array, metric: Metric, params: dict[str, Any]
) -> np.ndarray:
    """SciPy's metrics require dense input, so the matrices are densified block by block."""
    if metric in ZERO_INVARIANT_METRICS and "w" not in params:
        queries, points = _drop_shared_empty_columns(queries, points)
    block_size = MAX_DENSIFIED_ENTRIES // points.shape[1]
    distances = np.empty((queries.shape[0], points.shape[0]))
    for rows in parallel.make_slices(queries.shape[0], block_size):
        dense_queries = queries[rows].toarray()
        for columns in parallel.make_slices(points.shape[0], block_size):
            dense_points = points[columns].toarray()
            distances[rows, columns] = compute_distances(
                dense_queries, dense_points, metric, params
            )
    return distances


def _drop_shared_empty_columns(queries: Matrix, points: Matrix) -> tuple[Matrix, Matrix]:
    if not sparse.issparse(points) or points.shape[1] <= points.shape[0]:
        return queries, points
    stacked = products.drop_empty_columns(sparse.vstack([queries, points], format="csr"))
    return stacked[: queries.shape[0]], stacked[queries.shape[0] :]
