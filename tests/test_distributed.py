"""Several devices and several processes give the single-device result.

The device count is fixed when JAX starts, so the checks are in distributed.py, run as a script.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

QUICK_CPU = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def launch(devices, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.distributed", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | QUICK_CPU | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=280)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


def test_optimizers_on_four_devices():
    finish(launch(4, "optimizers"))


def test_tsne_on_four_devices():
    finish(launch(4, "tsne"))


def test_two_processes_over_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    finish(*(launch(1, "processes", port, process) for process in range(2)))
