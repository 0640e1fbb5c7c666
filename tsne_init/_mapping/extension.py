"""Optimizes new samples jointly, among the fixed samples of a reference embedding."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tsne_init._descent.result import TSNEResult
from tsne_init._io.placer_format import Reference
from tsne_init._run.affinities import build_affinities, build_sparse_affinities
from tsne_init._run.driver import Descent
from tsne_init._run.options import Options, get_or_default
from tsne_init._util import inputs
from tsne_init._util.inputs import Data, Matrix
from tsne_init._util.progress import DESCENT_WEIGHT, SEARCH_WEIGHT, open_bar


def make_options(
    reference: Reference,
    perplexity: float | Sequence[float] | None,
    late_exaggeration: float | None,
    max_iter: int | None,
    progress: bool | None,
) -> Options:
    """Returns the options of the reference's run, overridden by the arguments that are not None."""
    width, power = reference.kernel.width, reference.kernel.power
    is_student_t = power == (width + 1) / 2
    return Options(
        n_components=reference.embedding.shape[1],
        perplexity=get_or_default(perplexity, reference.affinity_perplexity or Options.perplexity),
        metric=reference.space.metric,
        metric_params=reference.space.metric_params or None,
        late_exaggeration=get_or_default(late_exaggeration, reference.late_exaggeration),
        dof=width if is_student_t else 1.0,
        alpha=None if is_student_t else power,
        max_iter=max_iter,
        progress=progress,
    )


def check_joint_distances(x: Data, n_reference: int) -> Matrix:
    distances = inputs.as_matrix(x, min_rows=1)
    if not distances.shape[0] == distances.shape[1] > n_reference:
        raise ValueError(
            f"x must be the square distance matrix of the {n_reference} reference samples followed "
            f"by the new samples, got shape {distances.shape}"
        )
    return distances


def extend_embedding(
    reference: Reference, data: Matrix, y_new: np.ndarray, options: Options
) -> TSNEResult:
    """Descends from the reference embedding and `y_new` (n_new, n_components).

    `data` holds the preprocessed new samples, or the precomputed distances among all samples.
    """
    y0 = np.vstack([reference.embedding, y_new])
    perplexity, metric, metric_params = options.perplexity, options.metric, options.metric_params
    with open_bar(SEARCH_WEIGHT + DESCENT_WEIGHT, options.progress):
        if metric == "precomputed":
            p, search = build_affinities(data, perplexity, metric, None, "auto", None)
        else:
            perplexities = inputs.as_perplexities(perplexity, len(y0))
            p, search = build_sparse_affinities(
                reference.space.append_points(data), perplexities, None
            )
        source = {"metric": metric, "metric_params": metric_params, "perplexity": perplexity}
        descent = Descent(dataclasses.replace(p, source=source), options, search)
        return descent.start(y0, np.arange(len(y0)) < len(reference.embedding))
