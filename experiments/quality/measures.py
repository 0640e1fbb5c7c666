"""The scores of an embedding, and the quality floor that they must reach."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.cluster import DBSCAN
from sklearn.neighbors import NearestNeighbors

import tsne_init
from experiments.quality.families import Dataset
from tsne_init import metrics

PRESERVATION_TOLERANCE = 0.005
KL_TOLERANCE = 0.01  # relative
MIN_GAP = 4.0  # between two components, in widths of the embedding's kernel
MIN_COMPONENT_FRACTION, MIN_COMPONENT_SIZE = 0.01, 5  # of a class


class Scores(NamedTuple):
    kl: float
    preservation_10: float
    preservation_40: float
    distance_correlation: float
    component_counts: list[int]  # of each class


def compute_exact_affinities(x: Any) -> tsne_init.Affinities:
    """Returns P at perplexity 30, on the exact neighbors as scikit-learn finds them."""
    distances, indices = NearestNeighbors().fit(x).kneighbors(n_neighbors=90)
    return tsne_init.Affinities.from_neighbors(indices, distances, 30)


def count_components(y: np.ndarray) -> int:
    """Counts the single-linkage components of one class, without the smallest."""
    # Rounding bounds the number of pairs in a dense cluster.
    cells, weights = np.unique(np.round(4 * y) / 4, axis=0, return_counts=True)
    sizes = np.bincount(DBSCAN(MIN_GAP, min_samples=1).fit_predict(cells), weights)
    return max(int((sizes >= max(MIN_COMPONENT_FRACTION * len(y), MIN_COMPONENT_SIZE)).sum()), 1)


def score_embedding(dataset: Dataset, p: tsne_init.Affinities, y: np.ndarray) -> Scores:
    x, classes = dataset.x, dataset.classes
    return Scores(
        float(tsne_init.kl_divergence(p, y)),
        metrics.neighbor_preservation(x, y, 10, sample=5000),
        metrics.neighbor_preservation(x, y, 40, sample=5000),
        metrics.distance_correlation(x, y, sample=1000),
        [count_components(y[classes == label]) for label in np.unique(classes)],
    )


def find_violations(scores: Scores, baseline: Scores) -> list[str]:
    """Returns the names of the measures in which `scores` falls below the floor of `baseline`."""
    counts = zip(scores.component_counts, baseline.component_counts, strict=True)
    is_violated = {
        "KL": scores.kl > (1 + KL_TOLERANCE) * baseline.kl,
        "at 10": scores.preservation_10 < baseline.preservation_10 - PRESERVATION_TOLERANCE,
        "at 40": scores.preservation_40 < baseline.preservation_40 - PRESERVATION_TOLERANCE,
        "split": any(count > 1 and baseline_count == 1 for count, baseline_count in counts),
    }
    return [name for name, violated in is_violated.items() if violated]
