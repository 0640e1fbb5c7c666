"""Samples as points of a metric space, whose distances are computed block by block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from tsne_init._search import generic_metrics, graphs, products
from tsne_init._search.generic_metrics import Metric as Metric
from tsne_init._search.neighbors import BLOCK_ENTRIES, square_row_distances
from tsne_init._search.scaler import Scaler
from tsne_init._util import inputs, parallel
from tsne_init._util.inputs import Matrix

FAST_METRICS = ("euclidean", "cosine", "correlation", "manhattan")
METRIC_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
# A sparse matrix is densified if it is this small, or if at least 1 entry in this many is stored.
MAX_DENSIFIED_SIZE, MAX_DENSIFIED_RATIO = 2**22, 16


@dataclasses.dataclass(eq=False)
class MetricSpace:
    """Samples and a metric.

    Attributes:
      points: (n_samples, n_features), the preprocessed samples. For cosine and correlation they
        are unit vectors, whose squared Euclidean distance is twice the metric. For "precomputed",
        the dense distance matrix.
      metric: A name without aliases, or a function.
      metric_params: Keyword arguments for the metric.
      scaler: The transformation that was applied to the points last, if any.
    """

    points: Matrix
    metric: Metric
    metric_params: dict[str, Any]
    scaler: Scaler | None = None

    @classmethod
    def from_data(
        cls, x: Matrix, metric: Metric, params: dict | None, *, precise: bool = False
    ) -> "MetricSpace":
        """With `precise`, the points are neither centered nor rounded, which preserves ties."""
        metric = METRIC_ALIASES.get(metric, metric) if isinstance(metric, str) else metric
        if metric == "precomputed":
            if sparse.issparse(x):
                raise ValueError("x must be a dense distance matrix here, got a sparse graph")
            graphs.check_distances(x)
            return cls(x, metric, {})
        max_dense_size = max(MAX_DENSIFIED_SIZE, MAX_DENSIFIED_RATIO * getattr(x, "nnz", 0))
        is_sparse = sparse.issparse(x) and x.shape[0] * x.shape[1] > max_dense_size
        space = cls(x if is_sparse else inputs.to_dense(x), metric, params or {})
        space.points = space.preprocess_rows(space.points)
        if not space.is_fast:
            space.metric_params = params or generic_metrics.estimate_params(metric, space.points)
            space._check_metric()
        elif not precise:
            space.scaler = Scaler.fit(space.points)
            space.points = space.scaler.transform(space.points)
        return space

    @property
    def is_fast(self) -> bool:
        """Whether the metric is implemented here, and not by `generic_metrics`."""
        return self.metric in FAST_METRICS and not self.metric_params

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.points)

    @property
    def uses_products(self) -> bool:
        """Whether distances are computed from matrix products."""
        return self.is_fast and self.metric != "manhattan"

    def preprocess_rows(self, x: Matrix) -> Matrix:
        """Converts samples (n_queries, n_features) to the representation of `points`."""
        x = sparse.csr_array(x, dtype=np.float64) if self.is_sparse else inputs.to_dense(x)
        if not self.is_fast:
            return x.astype(np.float64)
        if self.metric in ("cosine", "correlation"):
            x = _normalize_rows(x, center=self.metric == "correlation")
        return x if self.scaler is None else self.scaler.transform(x)

    def append_points(self, queries: Matrix) -> "MetricSpace":
        """Returns a new space of these points, followed by the preprocessed `queries`."""
        blocks = [self.points, queries]
        points = sparse.vstack(blocks, format="csr") if self.is_sparse else np.vstack(blocks)
        return dataclasses.replace(self, points=points)

    def compute_distance_block(self, queries: Matrix, points: Matrix) -> np.ndarray:
        """Returns a new array (n_queries, n_points) of reduced distances.

        A reduced distance is an increasing function of the distance: the squared Euclidean distance
        between points if `uses_products`, and otherwise the distance itself. In a sparse space,
        `points` must be all of `self.points`.
        """
        if self.metric == "precomputed":
            return queries.astype(np.float64)
        if not self.is_fast or (self.metric == "manhattan" and self.is_sparse):
            return generic_metrics.compute_distances(
                queries, points, self.metric, self.metric_params
            )
        if self.metric == "manhattan":
            return cdist(queries, points, "cityblock")
        if not self.is_sparse:
            return products.compute_squared_distances(queries, points)
        block = self._sparse_euclidean.compute_squared_distances(queries)
        if self.metric == "correlation":  # sparse rows are not centered
            sums = products.compute_row_sums(queries)[:, None] - products.compute_row_sums(points)
            block -= np.square(sums) / points.shape[1]
        return block

    def to_squared_distances(self, block: np.ndarray) -> np.ndarray:
        """Converts reduced distances to squared distances, in an arbitrary unit for each row."""
        block = np.maximum(block, 0)
        return block if self.is_fast and self.metric == "euclidean" else square_row_distances(block)

    def map_distance_blocks[T](
        self, task: Callable[[np.ndarray, np.ndarray], T], rows: np.ndarray, work: float = 0
    ) -> list[T]:
        """Returns `task(batch, block)` for consecutive batches of `rows`, computed in parallel.

        `block` (batch_size, n_samples) holds float64 reduced distances, with infinity for the
        distance of a sample to itself. The progress bar advances by `work`.
        """
        points = self.points.astype(float, copy=False) if self.is_fast else self.points

        def process_batch(batch: slice) -> T:
            block = self.compute_distance_block(points[rows[batch]], points)
            block[np.arange(len(block)), rows[batch]] = np.inf
            return task(rows[batch], block)

        batches = parallel.make_slices(
            len(rows), np.clip(BLOCK_ENTRIES // points.shape[0], 16, 256)
        )
        return parallel.map_threaded(process_batch, batches, "distances", work)

    @functools.cached_property
    def _sparse_euclidean(self) -> products.SparseEuclidean:
        return products.SparseEuclidean(self.points)

    def _check_metric(self) -> None:
        try:
            self.compute_distance_block(self.points[:1], self.points[:2])
        except (ValueError, TypeError, ImportError) as error:
            raise ValueError(
                f"metric must be one of {', '.join(FAST_METRICS)}, precomputed, or a metric of "
                f"scikit-learn's pairwise_distances, got {self.metric!r}: {error}"
            ) from error


def _normalize_rows(x: Matrix, center: bool) -> Matrix:
    """Scales rows to unit norm after optional centering. Sparse rows are scaled but not shifted."""
    x = x.astype(np.float64)
    maxima, minima = (inputs.to_dense(bound) for bound in (x.max(1), x.min(1)))
    is_undefined = (maxima == minima) & (center | (maxima == 0))
    if is_undefined.any():
        cause = "constant, so its correlation" if center else "zero, so its cosine"
        raise ValueError(f"row {is_undefined.argmax()} is {cause} distance is undefined")
    x = x / np.maximum(maxima, -minima)[:, None]
    if sparse.issparse(x):
        x = sparse.csr_array(x)
        mean_terms = center * products.compute_row_sums(x) ** 2 / x.shape[1]
        return sparse.csr_array(
            x / np.sqrt(products.compute_squared_norms(x) - mean_terms)[:, None]
        )
    x -= center * x.mean(1, keepdims=True)
    return x / np.sqrt(products.compute_squared_norms(x))[:, None]
