"""Centers and scales data, so that float32 represents its distances whatever its units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from tsne_init._util import inputs, parallel, tracing
from tsne_init._util.inputs import Matrix

# Squares of this magnitude do not overflow, and inliers far below an outlier do not underflow.
TARGET_MAGNITUDE = 2.0**30
MAX_QUERY_RATIO = 2.0**20  # new samples are clipped to this multiple of `max_abs_deviation`
MAX_DYNAMIC_RANGE = 1e18
MEDIAN_SAMPLE_SIZE = 101


class Scaler(NamedTuple):
    """Converts dense data to centered float32. Sparse data is only scaled, and has no `center`."""

    center: np.ndarray | None
    max_abs_deviation: float

    @classmethod
    def fit(cls, x: Matrix) -> "Scaler":
        """Raises `ValueError` for an outlier that would make all other distances underflow."""
        sample = take_median_sample(x)
        if sparse.issparse(x):
            center: Any = 0
            max_deviation = abs(x).max()
        else:  # a mean would follow outliers, and the other samples would lose precision
            center = np.median(sample.astype(np.float64), axis=0)
            max_deviation = max((x.max(0) - center).max(), (center - x.min(0)).max())
        radii = inputs.to_dense(abs(sample - center).max(1))
        if radii.any() and max_deviation / MAX_DYNAMIC_RANGE > np.quantile(radii[radii > 0], 0.1):
            row, column = np.unravel_index(abs(x - center).argmax(), x.shape)
            raise ValueError(
                f"x must have a dynamic range below {MAX_DYNAMIC_RANGE:g}, got "
                f"{x[row, column]:.3g} at row {row}, column {column}. If that marks a missing "
                "value, drop the row or impute the value"
            )
        return cls(None if sparse.issparse(x) else np.asarray(center), float(max_deviation) or 1.0)

    @property
    def unit(self) -> float:
        """The distance in the data that a distance of 1 between transformed samples stands for."""
        return self.max_abs_deviation / (1 if self.center is None else TARGET_MAGNITUDE)

    def transform(self, x: Matrix) -> Matrix:
        if self.center is None:
            return (x / self.max_abs_deviation).minimum(MAX_QUERY_RATIO).maximum(-MAX_QUERY_RATIO)
        points, limit = np.empty(x.shape, np.float32), MAX_QUERY_RATIO * TARGET_MAGNITUDE

        def convert_rows(rows: slice) -> None:
            block = x[rows] - self.center
            block *= TARGET_MAGNITUDE / self.max_abs_deviation
            points[rows] = block.clip(-limit, limit, out=block)

        parallel.map_threaded(convert_rows, parallel.make_slices(len(x), 2**18 // x.shape[1]))
        return points


def normalize_range(x: Matrix) -> Matrix:
    """Centers and scales `x`, which may be traced, so that its squares fit its dtype."""
    if tracing.is_traced(x):
        x = x - jnp.median(take_median_sample(x), axis=0, keepdims=True)
        return x / jnp.where(x.any(), abs(x).max(), 1)
    return x / (abs(x).max() or 1) if sparse.issparse(x) else Scaler.fit(x).transform(x)


def take_median_sample(x: Matrix) -> Matrix:
    """Returns at most `MEDIAN_SAMPLE_SIZE` evenly spaced rows."""
    return x[:: -(-x.shape[0] // MEDIAN_SAMPLE_SIZE)]
