"""Assertions on the tables that the `run_command` fixture returns."""

import re

import numpy as np

NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\bnan\b|\binf\b)")


def assert_in_range(table, column, low=0, high=np.inf):
    """Asserts that each cell of `column` has only finite numbers, the first in (low, high)."""
    assert table
    for row in table:
        numbers = [float(text) for text in NUMBER.findall(row[column])]
        assert numbers, row
        assert np.isfinite(numbers).all(), row
        assert low < numbers[0] < high, row
