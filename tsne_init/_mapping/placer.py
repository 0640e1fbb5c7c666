"""Maps new samples into a fixed reference embedding."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tsne_init._affinity.perplexity import calibrate_in_parallel, count_neighbors
from tsne_init._descent import plan
from tsne_init._descent.result import TSNEResult
from tsne_init._forces.kernel import Kernel
from tsne_init._io import archive, placer_format
from tsne_init._mapping import extension, novelty, positions
from tsne_init._search import graphs
from tsne_init._search.device_queries import DeviceQueryIndex
from tsne_init._search.index import NeighborIndex
from tsne_init._search.neighbors import Neighbors
from tsne_init._search.space import Metric, MetricSpace
from tsne_init._util import inputs, tables
from tsne_init._util.inputs import Data, Matrix

# A squared distance below this fraction of the farthest neighbor's is rounding error.
DUPLICATE_TOLERANCE = 1e-8


class Placement(NamedTuple):
    """The result of `Placer.place` for n_new samples.

    Attributes:
      positions: (n_new, n_components).
      neighbors: (n_new, k), the indices of the nearest reference samples, nearest first; -1 where
        a sparse graph has fewer than k.
      weights: (n_new, k), the probability of each neighbor. Each row sums to 1.
      novelty: (n_new,), the fraction of reference samples whose mean distance to their neighbors
        is below the new sample's. It is uniform on [0, 1] for samples from the reference's
        distribution, so a threshold of 0.95 flags 5% of those, and near 1 for a class that the
        reference lacks. NaN for precomputed distances without `x`.
    """

    positions: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray
    novelty: np.ndarray


class Placer:
    """Maps new samples into the embedding of the reference data `x`.

    `place` and `transform` map each sample independently, to where the attractive forces of its
    nearest reference samples balance. The search starts at the best neighbor's position, so a
    sample ends inside one cluster and not between two. A reference sample gets its fitted position;
    among duplicates, that of the first. `extend` optimizes the new samples jointly.

    Args:
      x: The embedded data (n_reference, n_features). For `metric="precomputed"`, its distances
        (n_reference, n_reference), or None.
      embedding: A `TSNEResult`, or an array (n_reference, n_components).
      metric: As passed to `tsne`. None uses the result's metric, or "euclidean" for an array.
      metric_params: Keyword arguments for the metric.
      perplexity: The effective number of neighbors of a new sample; it has three times as many.
      dof: As passed to `tsne`. None uses the result's value, or 1 for an array.
      alpha: As passed to `tsne`, instead of `dof`.

    Example:
      >>> import numpy as np, tsne_init
      >>> x = np.random.default_rng(0).normal(size=(220, 10))
      >>> placer = tsne_init.Placer(x[:200], tsne_init.tsne(x[:200]))
      >>> placer.place(x[200:]).positions.shape
      (20, 2)
    """

    def __init__(
        self,
        x: Data | None,
        embedding: ArrayLike | TSNEResult,
        *,
        metric: Metric | None = None,
        metric_params: dict[str, Any] | None = None,
        perplexity: float = 5.0,
        dof: float | None = None,
        alpha: float | None = None,
    ) -> None:
        kernel, fields = Kernel.from_options(1.0 if dof is None else dof, alpha), dict[str, Any]()
        if isinstance(embedding, TSNEResult):
            source, settings = embedding.source, embedding.settings
            if metric is None and source.get("metric") is None:
                raise ValueError("the result does not record its metric: pass metric= to Placer")
            if metric is None:
                metric, metric_params = source["metric"], metric_params or source["metric_params"]
            kernel = settings.kernel if dof is None and alpha is None else kernel
            fields["affinity_perplexity"] = np.asarray(source.get("perplexity")).tolist()
            fields["late_exaggeration"] = np.asarray(settings.late_exaggeration).item()
            embedding = embedding.embedding
        inputs.check_positive("perplexity", perplexity)
        if metric == "precomputed":
            space = MetricSpace(np.empty((np.shape(embedding)[0], 0)), "precomputed", {})
        else:
            space = MetricSpace.from_data(inputs.as_matrix(x), metric or "euclidean", metric_params)
            fields["column_names"] = tables.get_column_names(x)
        y = inputs.as_embedding(embedding, space.points.shape[0], None, "embedding").copy()
        if metric == "precomputed" and x is not None:
            distances, k = inputs.as_matrix(x), count_neighbors([perplexity], len(y) - 1)
            inputs.check_pairwise(distances, "distances", len(y))
            fields["mean_distances"] = novelty.tabulate_mean_distances(distances, k)
        self._reference = placer_format.Reference(space, y, kernel, float(perplexity), **fields)

    def place(self, x: Data) -> Placement:
        """Maps new samples, and reports their neighbors and novelty.

        Args:
          x: New samples (n_new, n_features), or precomputed distances (n_new, n_reference). If both
            `x` and the reference are tables, columns are matched by name.

        Returns:
          The positions, neighbors, weights and novelty.
        """
        return self._place_queries(self._preprocess_queries(x), with_novelty=True)

    def transform(self, x: Data) -> np.ndarray:
        """Maps new samples.

        Args:
          x: As for `place`.

        Returns:
          The positions (n_new, n_components).
        """
        return self._place_queries(self._preprocess_queries(x), with_novelty=False).positions

    def extend(
        self,
        x: Data,
        *,
        perplexity: float | Sequence[float] | None = None,
        late_exaggeration: float | None = None,
        max_iter: int | None = None,
        progress: bool | None = None,
    ) -> TSNEResult:
        """Adds new samples to the embedding, while the reference samples stay fixed.

        The new samples start at the positions from `transform`, and descend on the affinity matrix
        P of all samples. Those of a known class join its cluster, and a new class forms its own.

        Args:
          x: New samples, as for `place`. For precomputed distances, the square matrix of all
            n_reference + n_new samples, with the reference first.
          perplexity: Of P. None is the value of the reference's result, or else 30.
          late_exaggeration: As for `tsne`. None is the value of the reference's result, or else 1.
          max_iter: As for `tsne`.
          progress: As for `tsne`.

        Returns:
          A result whose rows are the reference samples, followed by the new samples.
        """
        reference, n_reference = self._reference, len(self._reference.embedding)
        options = extension.make_options(
            reference, perplexity, late_exaggeration, max_iter, progress
        )
        if reference.space.metric == "precomputed":
            data = extension.check_joint_distances(x, n_reference)
            queries = data[n_reference:, :n_reference]
        else:
            data = queries = self._preprocess_queries(x)
        y_new = self._place_queries(queries, with_novelty=False).positions
        return extension.extend_embedding(reference, data, y_new, options)

    def save(self, path: str | os.PathLike) -> None:
        """Writes a NumPy archive without pickle. It includes a copy of the reference data.

        Args:
          path: The file name; no suffix is added.
        """
        description, arrays = placer_format.encode_reference(self._reference)
        placer_format.check_serializable(description)
        archive.write_archive(path, description, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Placer":
        """Reads a file that `save` wrote.

        Args:
          path: The file name.

        Returns:
          A placer that gives the same results as the saved one.
        """
        placer = cls.__new__(cls)
        placer._reference = archive.read_archive(
            path, "Placer", placer_format.VERSION, placer_format.decode_reference
        )
        return placer

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return placer_format.encode_reference(self._reference)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self._reference = placer_format.decode_format_1(state)
        else:
            self._reference = placer_format.decode_reference(*state)

    def _preprocess_queries(self, x: Data) -> Matrix:
        """Validates new samples, and returns them as points of the space, or as distances."""
        space, queries = self._reference.space, inputs.as_matrix(self._align_columns(x), min_rows=1)
        n_reference, n_features = space.points.shape
        if space.metric == "precomputed":
            inputs.check_pairwise(queries, "distances", n_reference)
            return queries
        if queries.shape[1] != n_features:
            raise ValueError(f"x must have {n_features} features, got {queries.shape[1]}")
        return space.preprocess_rows(queries)

    def _align_columns(self, x: Data) -> Data:
        expected, actual = self._reference.column_names, tables.get_column_names(x)
        if expected is None or actual is None or actual == expected:
            return x
        if unmatched := set(expected) ^ set(actual):
            raise ValueError(
                f"x must have the reference's columns, but {sorted(map(str, unmatched))} are in "
                "only one of the two tables"
            )
        if not len(set(expected)) == len(expected) == len(actual):
            raise ValueError(
                "x has duplicate column names, so its columns must be in the reference's order"
            )
        column_indices = {name: index for index, name in enumerate(actual)}
        return inputs.as_matrix(x, min_rows=1)[:, [column_indices[name] for name in expected]]

    def _place_queries(self, queries: Matrix, *, with_novelty: bool) -> Placement:
        reference, embedding = self._reference, self._reference.embedding
        duplicates, scores = np.full(queries.shape[0], -1), np.full(queries.shape[0], np.nan)
        if reference.space.metric == "precomputed":
            indices, distances = graphs.select_nearest(queries, self._index.k, exclude_self=False)
            if (is_empty := np.isinf(distances).all(1)).any():
                raise ValueError(
                    f"each row of x must store a distance, but row {is_empty.argmax()} has 0"
                )
            neighbors = Neighbors.from_distances(indices, distances)
            if with_novelty:
                scores = novelty.compute_precomputed_novelty(distances, reference.mean_distances)
        else:
            neighbors = self._index.find_neighbors(queries)
            duplicates[:] = [
                self._rows_by_hash.get(key, -1) for key in positions.hash_rows(queries)
            ]
            if with_novelty:
                scores = novelty.compute_quantiles(neighbors.mean_distance, self._mean_distances)
        order = np.lexsort((neighbors.indices, neighbors.squared_distances))
        indices = np.take_along_axis(neighbors.indices, order, 1)
        squared_distances = np.take_along_axis(neighbors.squared_distances, order, 1)
        weights = calibrate_in_parallel(squared_distances, [reference.perplexity])
        y = positions.compute_positions(embedding, indices, weights, reference.kernel)
        is_present = np.isfinite(squared_distances)
        tolerance = DUPLICATE_TOLERANCE * squared_distances.max(1, where=is_present, initial=0)
        is_near_duplicate = (duplicates < 0) & (squared_distances[:, 0] <= tolerance)
        duplicates = np.where(is_near_duplicate, indices[:, 0], duplicates)
        y[duplicates >= 0] = embedding[duplicates[duplicates >= 0]]
        return Placement(y, np.where(is_present, indices, -1), weights, scores)

    @functools.cached_property
    def _index(self) -> NeighborIndex | DeviceQueryIndex:
        space = self._reference.space
        k = count_neighbors([self._reference.perplexity], space.points.shape[0])
        method = plan.choose_search(space, k, None, is_auxiliary=True)
        if method == "devices":
            return DeviceQueryIndex(space, k)
        return NeighborIndex(space, k, approximate=method == "cells")

    @functools.cached_property
    def _mean_distances(self) -> np.ndarray:
        return novelty.sample_mean_distances(self._index)

    @functools.cached_property
    def _rows_by_hash(self) -> dict[bytes, int]:
        """The first reference row with each digest."""
        keys = positions.hash_rows(self._reference.space.points)
        return {key: row for row, key in reversed(list(enumerate(keys)))}
