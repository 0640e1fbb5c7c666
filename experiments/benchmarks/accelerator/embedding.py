"""Times t-SNE on the default device, from a NumPy input to a NumPy embedding."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import tsne_init
from experiments import _cli, synthetic
from experiments._timing import time_call

BASELINE_MODULES = {"cuML": "cuml", "gpu-tsne": "g_tsne"}  # each has a scikit-learn-style TSNE
COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
PRESERVATION_SAMPLE_SIZE = 500
MAX_SAMPLES_FOR_EXTRA_CALL = 100_000


@contextlib.contextmanager
def record_compilations() -> Iterator[list[float]]:
    """Yields a list that receives the seconds of each XLA compilation."""
    durations: list[float] = []

    def append_duration(event: str, duration_secs: float, **_: Any) -> None:
        if event == COMPILATION_EVENT:
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(append_duration)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(append_duration)


def _time_calls(function: Callable[[], Any], n_samples: int) -> tuple[_cli.TableRow, Any]:
    """Returns the times of the first call and of the fastest later one, and the last result."""
    seconds = []
    for _ in range(2 + (n_samples <= MAX_SAMPLES_FOR_EXTRA_CALL)):
        result = None  # frees the previous result's device memory
        call_seconds, result = time_call(function)
        seconds.append(call_seconds)
    row = {"first call, s": f"{seconds[0]:.3g}", "later calls, s": f"{min(seconds[1:]):.3g}"}
    return row, result


def _score_embedding(x: np.ndarray, embedding: np.ndarray) -> _cli.TableRow:
    score = tsne_init.metrics.neighbor_preservation
    return {
        f"preservation at {k}": f"{score(x, embedding, k, sample=PRESERVATION_SAMPLE_SIZE):.3f}"
        for k in (10, 40)
    }


def measure_tsne_init(n_samples: int) -> list[_cli.TableRow]:
    x, _ = synthetic.generate_hierarchy(n_samples)
    device = jax.devices()[0]  # initializes the backend, which is not timed
    with record_compilations() as compilations:
        timings, result = _time_calls(lambda: tsne_init.tsne(x, progress=False), n_samples)
    row = {"package": "tsne_init"} | timings | _score_embedding(x, result.embedding)
    row |= {
        "KL": f"{result.kl_divergence:.3f}",
        "recall": f"{float(result.affinities.recall):.3f}",
        "iterations": str(result.n_iter),
        "programs": str(len(compilations)),
    }
    if memory_stats := device.memory_stats():
        row["device memory, GB"] = f"{memory_stats['peak_bytes_in_use'] / 1e9:.2f}"
    return [row]


def measure_stages(n_samples: int) -> list[_cli.TableRow]:
    """Times the three public functions that `tsne` consists of."""
    x, _ = synthetic.generate_hierarchy(n_samples)
    key, rows = jax.random.key(0), []

    def run_stage(name: str, function: Callable[[], Any]) -> Any:
        with record_compilations() as compilations:
            timings, result = _time_calls(function, n_samples)
        rows.append({"stage": name} | timings | {"programs": str(len(compilations))})
        return result

    affinities = run_stage("affinities", lambda: tsne_init.affinities(x, progress=False))
    initial = run_stage("initialization", lambda: tsne_init.init.auto(key, x, affinities, 2))
    run_stage("descent", lambda: tsne_init.descend(affinities, initial, progress=False))
    return rows


def list_installed_baselines() -> list[str]:
    return [name for name, module in BASELINE_MODULES.items() if importlib.util.find_spec(module)]


def measure_baseline(name: str, n_samples: int) -> list[_cli.TableRow]:
    """Runs the baseline at its defaults, which include perplexity 30."""
    x, _ = synthetic.generate_hierarchy(n_samples)
    estimator_class = importlib.import_module(BASELINE_MODULES[name]).TSNE
    timings, y = _time_calls(lambda: np.asarray(estimator_class().fit_transform(x)), n_samples)
    return [timings | _score_embedding(x, y)]
