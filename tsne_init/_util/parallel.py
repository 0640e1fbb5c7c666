"""Runs NumPy code on a thread pool. Results do not depend on the number of threads."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from threadpoolctl import ThreadpoolController

from tsne_init._util import progress

DEFAULT_MAX_THREADS = 32
_max_threads: contextvars.ContextVar[int | None] = contextvars.ContextVar("threads", default=None)
_blas_lock = threading.Lock()


def make_slices(n: int, size: int) -> list[slice]:
    """Partitions `range(n)` into consecutive slices of at most `max(size, 1)` indices."""
    size = max(size, 1)
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


def map_threaded[T](
    task: Callable[[Any], T], items: Iterable, stage: str = "", work: float = 0
) -> list[T]:
    """Returns `task(item)` for each item. With a `stage`, advances the progress bar by `work`."""
    items = list(items)
    if len(items) == 1:
        return [task(items[0])]
    results = []
    with open_thread_pool() as executor:
        for result in executor.map(task, items):
            results.append(result)
            if stage:
                progress.update_bar(work / len(items), stage)
    return results


@contextlib.contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yields an executor with `get_thread_count()` workers, with BLAS limited to one thread."""
    executor = ThreadPoolExecutor(get_thread_count())
    with _limit_blas_threads():
        try:
            yield executor
        finally:
            executor.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the queue


@contextlib.contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Limits `get_thread_count`. As in scikit-learn, -1 is all cores and -2 all but one."""
    token = _max_threads.set(
        max(get_thread_count() + 1 + n_jobs, 1) if n_jobs and n_jobs < 0 else n_jobs
    )
    try:
        yield
    finally:
        _max_threads.reset(token)


def get_thread_count() -> int:
    return min(os.process_cpu_count() or 1, _max_threads.get() or DEFAULT_MAX_THREADS)


@contextlib.contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Limits each BLAS library to one thread, unless it is limited already.

    For some libraries the limit is process-wide. A call that overlaps another one must not record
    that call's limit as the value to restore.
    """
    blas, limiter = _get_blas_controller(), contextlib.ExitStack()
    try:
        with _blas_lock:
            paths = [lib.filepath for lib in blas.lib_controllers if lib.num_threads != 1]
            limiter.enter_context(blas.select(filepath=paths).limit(limits=1))
        yield
    finally:
        with _blas_lock:
            limiter.close()


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
