"""Reproduces James Melville's study of t-SNE initialization, with distance correlation added."""

import functools
from typing import Any

import numpy as np
from tqdm.auto import tqdm

import tsne_init
from experiments import _cli, _figures, datasets
from tsne_init import metrics

UNEXAGGERATED = {"learning_rate": 100, "exaggeration_iter": 0}
EXAGGERATED = {"learning_rate": 100, "early_exaggeration": 4, "exaggeration_iter": 100}
MILD = {"optimizer": tsne_init.delta_bar_delta(10, momentum=0.1), "exaggeration_iter": 0}
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "rand": EXAGGERATED | {"init": "random", "restarts": 10},
    "LE": UNEXAGGERATED | {"init": "laplacian"},
    "SPCA": UNEXAGGERATED | {"init": "spca"},
    "SPCA+X": EXAGGERATED | {"init": "spca"},
    "mild": MILD | {"init": "laplacian"},
    "NL": EXAGGERATED | {"init": "normlaplacian", "exaggeration_iter": 50},
    # The study's two secondary results, and this library's default initializations.
    "mild SPCA": MILD | {"init": "spca"},
    "LE as NL": EXAGGERATED | {"init": "laplacian", "exaggeration_iter": 50},
    "PCA+X": EXAGGERATED | {"init": "pca"},
    "ML": UNEXAGGERATED | {"init": "multilevel"},
}
# Neighbor preservation at k = 40 of the first six configurations, from the smallvis documentation.
PUBLISHED_PRESERVATION = {
    "iris": (0.9057, 0.9022, 0.9090, 0.9080, 0.9040, 0.9040),
    "s1k": (0.4670, 0.4682, 0.4689, 0.4665, 0.4728, 0.4657),
    "olivetti": (0.5246, 0.5234, 0.5189, 0.5205, 0.5209, 0.5172),
    "frey": (0.5870, 0.5806, 0.5820, 0.5857, 0.5814, 0.5860),
    "coil20": (0.7457, 0.7445, 0.7402, 0.7416, 0.7470, 0.7403),
    "mnist6k": (0.4362, 0.4358, 0.4343, 0.4370, 0.4390, 0.4355),
    "fashion6k": (0.4808, 0.4793, 0.4799, 0.4806, 0.4801, 0.4811),
}


def embed_and_score(x: np.ndarray, configuration: str, max_iter: int) -> dict[str, Any]:
    options = CONFIGURATIONS[configuration]
    embedding = tsne_init.tsne(
        x, perplexity=40, method="exact", max_iter=max_iter, progress=False, **options
    ).embedding
    return {
        "embedding": embedding.astype(float).round(2),
        "preservation": metrics.neighbor_preservation(x, embedding, 40, include_self=True),
        "correlation": metrics.distance_correlation(x, embedding),
    }


def main(argv: list[str] | None = None) -> None:
    parser, all_names = _cli.create_parser(__doc__), list(PUBLISHED_PRESERVATION)
    parser.add_argument("--sets", nargs="+", choices=all_names, default=all_names, help="datasets")
    args = parser.parse_args(argv)
    names, max_iter = (["iris"], 20) if args.quick else (args.sets, 1000)
    cache, preservation_rows, correlation_rows = _cli.ResultCache(args, "initialization"), [], []
    figure, axes = _figures.create_subplots(len(names), 6, width=1.9, height=1.8)
    for name, row_axes in zip(tqdm(names, disable=None), axes.reshape(-1, 6), strict=True):
        x, labels = datasets.load(name, args.data_dir)
        preservation_row, correlation_row, runs = {"dataset": name}, {"dataset": name}, {}
        for configuration in tqdm(CONFIGURATIONS, name, leave=False, disable=None):
            compute = functools.partial(embed_and_score, x, configuration, max_iter)
            run = runs[configuration] = cache.get_or_compute([name, configuration], compute)
            preservation_row[configuration] = f"{run['preservation']:.4f}"
            correlation_row[configuration] = f"{run['correlation']:.2f}"
        colors = np.arange(len(x)) if labels is None else labels
        for ax, (configuration, run), published in zip(
            row_axes, runs.items(), PUBLISHED_PRESERVATION[name], strict=False
        ):
            preservation_row[configuration] += f" ({run['preservation'] - published:+.4f})"
            tsne_init.plot(run["embedding"], colors, ax=ax, legend=False)
            ax.set_title(f"{name}, {configuration}", fontsize="small")
        preservation_rows.append(preservation_row)
        correlation_rows.append(correlation_row)
    _cli.report_table(args, "initialization-preservation", preservation_rows)
    _cli.report_table(args, "initialization-correlation", correlation_rows)
    _figures.save_figure(figure, _cli.get_output_path(args, "initialization.png"), dpi=90)


if __name__ == "__main__":
    main()
