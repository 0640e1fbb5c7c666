"""Reads tables and columns of pandas, polars, pyarrow and similar libraries, through narwhals."""

import numbers
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse


def read_numbers(x: Any, name: str) -> np.ndarray:
    """Converts a table or an array-like to an array, which is numeric if it is 2-D."""
    table = _wrap_table(x, name)
    if table is not None:
        # polars would convert these columns to integers, which then dominate all distances.
        for column_name, dtype in zip(
            get_column_names(x) or [], table.schema.dtypes(), strict=True
        ):
            if dtype.is_temporal():
                raise TypeError(
                    f"{name} must be numeric, got dtype {dtype} in column {column_name!r}"
                )
    try:
        array = np.asarray(x) if table is None else table.to_numpy()
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from None
    if array.dtype.kind in "biufc" or array.ndim != 2:
        return array
    if array.dtype.kind in "USTMm":
        raise TypeError(f"{name} must be numeric, got text or dates (dtype {array.dtype})")
    if array.dtype == object:
        column_names = get_column_names(x) or range(array.shape[1])
        for column_name, column in zip(column_names, array.T, strict=False):
            _check_numbers(column, name, column_name)
    return array.astype(np.float64)


def get_column_names(x: Any) -> list | None:
    """Returns the column names of a table, or None if `x` is not a table."""
    if nw.dependencies.is_pandas_like_dataframe(x):
        return list(x.columns)
    table = _wrap_table(x, "x")
    return None if table is None else table.columns


def read_column(column: Any, n_samples: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the non-missing entries of `column`, and a mask (n_samples,) of their positions.

    None, NaN, NaT, `pd.NA`, nulls and masked entries are missing.
    """
    table = _wrap_table(column, name)
    if table is not None and table.shape[1] == 1:
        column = table[:, 0]
    series = nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):  # without its nulls, an integer column keeps its dtype
        values, is_present = series.drop_nulls().to_numpy(), ~series.is_null().to_numpy()
    else:
        array = column.toarray() if sparse.issparse(column) else np.asarray(column)
        if array.dtype.kind == "U" and not isinstance(column, np.ndarray):
            array = np.array(column, object)  # NumPy converts NaN in a list of strings to "nan"
        is_present = ~np.broadcast_to(np.ma.getmask(column), array.shape)
        values = array[is_present]
    if is_present.shape not in ((n_samples,), (n_samples, 1), (1, n_samples)):
        raise ValueError(f"{name} must have shape ({n_samples},), got {is_present.shape}")
    is_valid = (
        np.fromiter(map(_is_present, values), bool) if values.dtype == object else values == values
    )
    is_present = is_present.flatten()
    is_present[is_present] = is_valid
    values = values[is_valid]
    if values.dtype == object and _are_numbers(values):
        values = np.array(values.tolist())
    return values, is_present


def get_categories(column: Any) -> list | None:
    """Returns the declared categories: [] if they have no order, None if not categorical."""
    categories = getattr(getattr(column, "dtype", None), "categories", None)
    series = nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and not series.implementation.is_pandas_like():
        if isinstance(series.dtype, nw.Enum):
            return list(series.dtype.categories)
        return [] if series.dtype == nw.Categorical else None
    # narwhals reads neither a bare `pd.Categorical` nor the order of an unordered one.
    return None if categories is None else list(categories)


def _wrap_table(x: Any, name: str) -> nw.DataFrame | None:
    if nw.dependencies.is_pandas_like_dataframe(x):  # narwhals rejects duplicate column names
        x = x.set_axis(range(x.shape[1]), axis=1)
    table = nw.from_native(x, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError(
            f"{name} must be in memory, got a lazy {type(x).__name__}: collect it first"
        )
    return table if isinstance(table, nw.DataFrame) else None


def _is_present(value: Any) -> bool:
    is_equal = value == value  # False for NaN and NaT; not a bool for `pd.NA`
    return value is not None and isinstance(is_equal, bool | np.bool_) and bool(is_equal)


def _are_numbers(values: np.ndarray) -> bool:
    return all(issubclass(cls, numbers.Number | np.bool_) for cls in set(map(type, values)))


def _check_numbers(column: np.ndarray, name: str, column_name: object) -> None:
    if _are_numbers(column):
        return
    row = next(row for row in range(len(column)) if not _are_numbers(column[row : row + 1]))
    error_type = TypeError if isinstance(column[row], str | bytes) else ValueError
    raise error_type(
        f"{name} must be numeric, without text or missing values, got {column[row]!r} at "
        f"row {row}, column {column_name!r}"
    )
