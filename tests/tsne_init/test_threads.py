"""Calls from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from threadpoolctl import threadpool_info

from tsne_init._util.parallel import _get_blas_controller, open_thread_pool


def get_blas_thread_counts():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


def test_overlapping_calls_restore_the_blas_thread_count(monkeypatch):
    """The second call starts under the first call's limit, and ends after it."""
    # A library with thread-local limits, such as faiss's, looks unlimited to the second call.
    info = {"filepath": "thread-local", "user_api": "blas", "num_threads": 4}
    library, controller = mock.Mock(**info, info=lambda **_: info), _get_blas_controller()
    monkeypatch.setattr(controller, "lib_controllers", [*controller.lib_controllers, library])
    expected = get_blas_thread_counts()
    second_started, first_finished = threading.Event(), threading.Event()

    def run_second_call():
        with open_thread_pool():
            second_started.set()
            assert first_finished.wait(timeout=30)

    with ThreadPoolExecutor(1) as executor:
        with open_thread_pool():
            assert {lib.num_threads for lib in controller.lib_controllers[:-1]} <= {1}
            second_call = executor.submit(run_second_call)
            assert second_started.wait(timeout=30)
        first_finished.set()
        second_call.result()
    assert get_blas_thread_counts() == expected
