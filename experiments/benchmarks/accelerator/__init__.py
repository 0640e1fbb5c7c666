"""Checks both packages on JAX's default device against the CPU, and times them there.

Needs no network. Each result is printed when it is ready, and the command ends within `--timeout`.
"""

import argparse
import functools
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from joblib.externals import loky

from experiments import _cli
from experiments.benchmarks.accelerator import checks, embedding, updates

SECTIONS = ("checks", "tsne", "optimizers", "baselines")
SAMPLE_COUNTS = (6_000, 70_000, 1_000_000)
QUICK_SAMPLE_COUNT = 200
DEFAULT_TIMEOUT = 460  # seconds; with the imports, the command ends within 8 minutes


class Job(NamedTuple):
    table: str
    label: _cli.TableRow  # the leading columns of the job's rows
    measure: Callable[[], list[_cli.TableRow]]


class Executor:
    """Calls each function in a new process, and terminates it at a shared deadline.

    A new process has no compiled programs and no allocated device memory, like a user's first call.
    """

    def __init__(self, timeout: float, *, in_process: bool) -> None:
        self.deadline, self.in_process = time.monotonic() + timeout, in_process

    def call[Result](
        self, function: Callable[..., Result], *args: Any, cpu: bool = False
    ) -> Result:
        if time.monotonic() >= self.deadline:
            raise TimeoutError
        if self.in_process:
            with jax.default_device("cpu" if cpu else None):
                return function(*args)
        pool = loky.ProcessPoolExecutor(1, env={"JAX_PLATFORMS": "cpu"} if cpu else None)
        future = pool.submit(function, *args)
        try:
            return future.result(self.deadline - time.monotonic())
        finally:
            pool.shutdown(kill_workers=not future.done())


def list_jobs(args: argparse.Namespace, executor: Executor) -> Iterator[Job]:
    """Yields the jobs in order of priority, since the timeout may cut off the last ones."""

    def bind(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        return functools.partial(executor.call, function, *arguments)

    def compare_with_cpu() -> list[_cli.TableRow]:
        actual = executor.call(checks.compute_results, args.quick)
        expected = executor.call(checks.compute_results, args.quick, cpu=True)
        return checks.compare_results(actual, expected)

    sizes = {n: {"samples": f"{n:,}"} for n in ([QUICK_SAMPLE_COUNT] if args.quick else args.sizes)}
    if "checks" in args.sections:
        yield Job("checks", {}, compare_with_cpu)
    if "tsne" in args.sections:
        for n_samples, label in sizes.items():
            yield Job("tsne", label, bind(embedding.measure_tsne_init, n_samples))
            yield Job("stages", label, bind(embedding.measure_stages, n_samples))
    if "optimizers" in args.sections:
        for name in ("AdamW", "tied_tonga") if args.quick else updates.OPTIMIZERS:
            label = {"optimizer": name}
            yield Job("optimizers", label, bind(updates.measure_update, name, args.quick))
    if "baselines" in args.sections:
        for n_samples, label in sizes.items():
            for name in embedding.list_installed_baselines():
                measure = bind(embedding.measure_baseline, name, n_samples)
                yield Job("tsne", label | {"package": name}, measure)


def run_job(job: Job) -> list[_cli.TableRow]:
    """Reports a timeout or an exception as a row, so that the remaining jobs still run."""
    try:
        rows = job.measure()
    except TimeoutError:
        rows = [{"status": "timeout"}]
    except Exception as error:
        traceback.print_exc()
        rows = [{"status": f"failed: {type(error).__name__}"}]
    return [job.label | row for row in rows]


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=SAMPLE_COUNTS, help="numbers of t-SNE samples"
    )
    parser.add_argument(
        "--timeout", type=float, default=DEFAULT_TIMEOUT, help="seconds for the whole command"
    )
    args = parser.parse_args(argv)
    executor = Executor(args.timeout, in_process=args.quick)
    tables: dict[str, list[_cli.TableRow]] = {}
    for job in list_jobs(args, executor):
        for row in run_job(job):
            print(f"{job.table}:", "; ".join(f"{k} = {v}" for k, v in row.items()), flush=True)
            tables.setdefault(job.table, []).append(row)
    for name, rows in tables.items():
        _cli.report_table(args, f"accelerator-{name}", rows)
    if any(row.get("status", "").startswith("failed") for rows in tables.values() for row in rows):
        raise SystemExit(1)
