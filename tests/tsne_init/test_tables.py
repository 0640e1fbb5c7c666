"""Tables of pandas, polars and pyarrow as input data."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tsne_init import affinities
from tsne_init._util.inputs import as_matrix

COLUMNS = {"a": [1, 2, 3], "b": [0.5, 1.5, 2.5], "c": [True, False, True]}
TABLE_TYPES = {
    "pandas": pd.DataFrame,
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "object pandas": lambda columns: pd.DataFrame(columns, dtype=object),
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
}
INVALID_COLUMNS = {
    "datetime": ([datetime.datetime(2020, 1, day) for day in (1, 2, 3)], "column 'd'"),
    "date": ([datetime.date(2020, 1, day) for day in (1, 2, 3)], "column 'd'"),
    "duration": ([datetime.timedelta(days) for days in (1, 2, 3)], "column 'd'"),
    "text": (["1", "2", "3"], "column 'd'"),
    "null": ([1, None, 3], "row 1, column (3|'d')"),
}


@pytest.mark.parametrize("make_table", TABLE_TYPES.values(), ids=TABLE_TYPES)
def test_mixed_numeric_columns_become_floats(make_table):
    np.testing.assert_array_equal(as_matrix(make_table(COLUMNS)), np.transpose([*COLUMNS.values()]))


@pytest.mark.parametrize("make_table", TABLE_TYPES.values(), ids=TABLE_TYPES)
@pytest.mark.parametrize(("column", "message"), INVALID_COLUMNS.values(), ids=INVALID_COLUMNS)
def test_error_names_a_non_numeric_column(make_table, column, message):
    with pytest.raises((TypeError, ValueError), match=message):
        affinities(make_table(COLUMNS | {"d": column}), 1)


def test_sparse_and_categorical_pandas_columns_keep_their_values():
    frame = pd.DataFrame(COLUMNS).astype({"a": "category", "b": pd.SparseDtype(float)})
    np.testing.assert_array_equal(as_matrix(frame), as_matrix(pd.DataFrame(COLUMNS)))


def test_lazy_frame_raises():
    with pytest.raises(TypeError, match="collect"):
        affinities(pl.LazyFrame(COLUMNS), 1)
