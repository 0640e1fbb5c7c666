"""Times the operations on a finished embedding, on synthetic clusters in 50 dimensions.

Plots include rendering to PNG. The embeddings are cached in the output directory. `--memory` gives
the peak of NumPy's and Python's allocations during a call, without its inputs and JAX's buffers.
"""

import argparse
import io
import tracemalloc
from collections.abc import Callable

import matplotlib

import tsne_init
from experiments import _cli, synthetic
from experiments._timing import time_call

OPERATIONS = ("neighbor_preservation_samples", "plot", "stretched_edges", "annotate", "extend")
NEW_SAMPLE_FRACTION = 0.1


def benchmark_size(n_samples: int, args: argparse.Namespace) -> _cli.TableRow:
    x, labels = synthetic.generate_hierarchy(round(n_samples * (1 + NEW_SAMPLE_FRACTION)))
    x, x_new, labels = x[:n_samples], x[n_samples:], labels[:n_samples]
    if not (path := _cli.get_output_path(args, f"analysis-{n_samples}.tsne")).exists():
        tsne_init.tsne(x).save(path)
    result = tsne_init.TSNEResult.load(path)

    def render_plot(**options: bool) -> None:
        ax = tsne_init.plot(result, labels, **options)  # type: ignore[arg-type]
        ax.figure.savefig(io.BytesIO())  # type: ignore[union-attr]

    calls: dict[str, Callable[[], object]] = {
        "neighbor_preservation_samples": lambda: tsne_init.metrics.neighbor_preservation_samples(
            x, result.embedding
        ),
        "plot": render_plot,
        "stretched_edges": lambda: render_plot(stretched_edges=True),
        "annotate": lambda: render_plot(annotate=True),
        "extend": lambda: tsne_init.Placer(x, result).extend(x_new),
    }
    measure = measure_memory if args.memory else measure_time
    return {"samples": f"{n_samples:,}"} | {name: measure(calls[name]) for name in args.operations}


def measure_time(call: Callable[[], object]) -> str:
    return f"{time_call(call)[0]:.2f} s"


def measure_memory(call: Callable[[], object]) -> str:
    tracemalloc.start()
    call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak_bytes / 1e6:.0f} MB"


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1000, 100_000, 1_000_000])
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--memory", action="store_true", help="measure memory instead of time")
    args = parser.parse_args(argv)
    matplotlib.use("agg")
    sizes = [300] if args.quick else args.sizes
    _cli.report_table(args, "analysis", [benchmark_size(size, args) for size in sizes])


if __name__ == "__main__":
    main()
