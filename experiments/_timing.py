"""Wall-clock timing of JAX and NumPy code."""

import time
from collections.abc import Callable

import jax


def time_call[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Returns the seconds until the result of `function()` is ready, and that result."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start_time, result
