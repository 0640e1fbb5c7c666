"""Prepares an initialization for the default schedule.

Gradient descent cannot move a sample across a large embedding, or join the parts of a large
cluster. So such defects are repaired on the graph of P before the descent begins.
"""

from typing import NamedTuple

import numpy as np

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.plan import Plan
from tsne_init._forces import edges
from tsne_init._multilevel.embedding import OUTPUT_STD, embed_hierarchy
from tsne_init._multilevel.hierarchy import Hierarchy, get_pruned_graph, smooth_samples
from tsne_init._run.options import Options
from tsne_init._run.relocation import relocate_free_samples
from tsne_init._util import tracing
from tsne_init._util.inputs import Array

# A pre-optimized initialization has this standard deviation, and this fraction of P on short edges.
MIN_PREOPTIMIZED_STD, MIN_SHORT_EDGE_FRACTION = 1.0, 0.2
SHORT_EDGE_LENGTH = 0.1  # relative to the RMS radius
UNCONVERGED_STD = 0.3  # at most; small enough for the exaggeration to reshape each cluster


class Initialization(NamedTuple):
    """The positions at iteration 0, and what `resolve_options` needs to know of them."""

    y: np.ndarray
    is_preoptimized: bool
    is_coarsened: bool = False


def is_preoptimized(p: Affinities, y: Array) -> Array:
    """Returns whether y (n_samples, n_components) is of an embedding's size, with short edges."""
    is_large = y.var(0).mean() >= MIN_PREOPTIMIZED_STD**2
    if not (tracing.is_traced(is_large) or is_large):
        return False
    sample, y = tracing.to_host((edges.sample_edges(p)[0], y))
    long_fraction = edges.compute_long_edge_fraction(sample, y.T, SHORT_EDGE_LENGTH)
    return is_large & (long_fraction < 1 - MIN_SHORT_EDGE_FRACTION)


def prepare_initialization(
    p: Affinities,
    resident_p: Affinities,
    y0: np.ndarray,
    fixed: np.ndarray | None,
    options: Options,
    plan: Plan,
    is_warm: bool,
) -> Initialization:
    """Returns `y0`, repaired unless `learning_rate`, `optimizer` or `exaggeration_iter` is set.

    `resident_p` is from `Engine.get_resident_affinities`.
    `is_warm` says that `y0` is known to be an earlier embedding.
    """
    preoptimized = is_warm or fixed is not None or bool(is_preoptimized(p, y0))
    is_default = options.uses_default_optimizer and options.exaggeration_iter is None
    if not is_default or options.max_iter == 0:
        return Initialization(y0, preoptimized)
    if fixed is not None and fixed.any():
        return Initialization(relocate_free_samples(get_pruned_graph(p), y0, fixed), True)
    if is_warm or (preoptimized and _compute_std(y0) > 2 * OUTPUT_STD):  # an earlier embedding
        return Initialization(_shrink_to(smooth_samples(resident_p, y0), OUTPUT_STD), True)
    if preoptimized:
        return Initialization(y0, True)
    if plan.coarsens:
        hierarchy, rng = Hierarchy(resident_p), np.random.default_rng(0)
        y = embed_hierarchy(hierarchy, hierarchy.compute_group_means(y0), options.kernel, rng)
        if is_preoptimized(p, y):  # unless the data has little structure
            return Initialization(y, True)
        return Initialization(_shrink_to(y, UNCONVERGED_STD), False, is_coarsened=True)
    return Initialization(_shrink_to(y0, UNCONVERGED_STD), False)


def _compute_std(y: np.ndarray) -> float:
    return float(y.var(0, dtype=np.float64).mean() ** 0.5)


def _shrink_to(y: np.ndarray, max_std: float) -> np.ndarray:
    std = _compute_std(y)
    return y if std <= max_std else ((y - y.mean(0)) * (max_std / std)).astype(np.float32)
