"""Checks the default t-SNE embedding against openTSNE's defaults and a long run from PCA.

Prints the scores and any violation of the quality floor, and writes a contact sheet for each size.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import tsne_init
from experiments import _cli, _figures
from experiments.quality import measures
from experiments.quality.families import FAMILIES, Dataset, generate_dataset

# One between each two thresholds of `tsne_init/_descent/plan.py`, and one beyond each end.
SIZES = (400, 800, 1100, 2000, 2900, 4000, 8000, 16_000, 31_000, 40_000, 210_000)


def embed_by_default(dataset: Dataset) -> np.ndarray:
    init: Any = "auto" if dataset.previous_x is None else tsne_init.tsne(dataset.previous_x)
    return tsne_init.tsne(dataset.x, init=init).embedding


def embed_by_long_run(dataset: Dataset) -> np.ndarray:
    return tsne_init.tsne(dataset.x, init="pca", exaggeration_iter=250, max_iter=1000).embedding


def embed_by_opentsne(dataset: Dataset) -> np.ndarray:
    from openTSNE import TSNE

    return np.array(TSNE(n_jobs=-1, random_state=0).fit(dataset.x))


BASELINES: dict[str, Callable[[Dataset], np.ndarray]] = {
    "openTSNE": embed_by_opentsne,
    "long-run": embed_by_long_run,
}


def evaluate_size(n_samples: int, args: argparse.Namespace) -> list[_cli.TableRow]:
    """Returns the scores of all families at one size, and writes their contact sheet."""
    figure, axes = _figures.create_subplots(1 + len(args.baselines), len(args.families), 2.2, 2.3)
    rows = []
    for family, column in zip(args.families, axes.reshape(-1, len(args.families)).T, strict=True):
        dataset = generate_dataset(family, n_samples, args.seed)
        embeddings = {"default": embed_by_default(dataset)}
        for name in args.baselines:
            path = _cli.get_output_path(args, f"{name}-{family}-{n_samples}-{args.seed}.npy")
            if not path.exists():  # the baselines take far longer than the default run
                np.save(path, BASELINES[name](dataset))
            embeddings[name] = np.load(path)
        p = measures.compute_exact_affinities(dataset.x)
        score = functools.partial(measures.score_embedding, dataset, p)
        scores = {name: score(y) for name, y in embeddings.items()}
        for ax, (name, y) in zip(column, embeddings.items(), strict=True):
            tsne_init.plot(y, values=dataset.colors, ax=ax, legend=False, palette="turbo")
            ax.set_title(f"{family}, {name}\nKL {scores[name].kl:.3f}", fontsize="small")
        rows += [
            {"family": family, "samples": str(n_samples), "baseline": name}
            | _format_comparison(scores["default"], scores[name])
            for name in args.baselines
        ]
    _figures.save_figure(figure, _cli.get_output_path(args, f"quality-{n_samples}.png"), dpi=80)
    return rows


def _format_comparison(scores: measures.Scores, baseline: measures.Scores) -> _cli.TableRow:
    return {
        "KL ratio": f"{scores.kl / baseline.kl:.3f}",
        "Δ at 10": f"{scores.preservation_10 - baseline.preservation_10:+.3f}",
        "Δ at 40": f"{scores.preservation_40 - baseline.preservation_40:+.3f}",
        "Δ correlation": f"{scores.distance_correlation - baseline.distance_correlation:+.2f}",
        "components": f"{sum(scores.component_counts)} / {sum(baseline.component_counts)}",
        "violations": ", ".join(measures.find_violations(scores, baseline)) or "none",
    }


def main(argv: list[str] | None = None) -> None:
    parser = _cli.create_parser(__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    for n_samples in [300] if args.quick else args.sizes:
        _cli.report_table(args, f"quality-{n_samples}", evaluate_size(n_samples, args))


if __name__ == "__main__":
    main()
