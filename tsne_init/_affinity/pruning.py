"""Speeds up the attractive forces: prunes light edges of P, and reorders samples for locality."""

import jax
import numpy as np
from scipy import sparse

from tsne_init._affinity.affinities import Affinities, select_entries

MIN_ROW_FRACTION = 0.7  # of its sum that a row must retain
THRESHOLD_SAMPLE_SIZE = 131_071  # entries from which the weight threshold is estimated


def prune_edges(p: Affinities, mass: float) -> sparse.csr_array:
    """Returns the largest entries of P, which sum to about `mass`.

    A row that would retain less than `MIN_ROW_FRACTION` of its sum keeps all of its edges.
    """
    if mass == 1:
        return p.to_scipy()
    weights, rows, _ = jax.device_get(p).entries()
    threshold = estimate_weight_threshold(weights, mass)
    pruned = select_entries(p, lambda weights, *_: weights >= threshold)
    row_sums = np.bincount(rows[:, 0], weights @ np.ones_like(weights[0]), p.n)[: p.n]
    is_exempt = pruned.sum(1) < MIN_ROW_FRACTION * row_sums
    if not is_exempt.any():
        return pruned
    return select_entries(
        p, lambda w, i, j: (w >= threshold) | ((w > 0) & (is_exempt[i] | is_exempt[j]))
    )


def estimate_weight_threshold(weights: np.ndarray, mass: float) -> np.floating:
    """Returns the weight at and above which the entries hold about `mass` of the total."""
    sample = np.sort(weights[:: max(weights.size // THRESHOLD_SAMPLE_SIZE, 1)], axis=None)
    cumulative = np.cumsum(sample, dtype=np.float64)
    return sample[np.searchsorted(cumulative, (1 - mass) * cumulative[-1])]


def compute_locality_permutation(graph: sparse.csr_array) -> np.ndarray:
    """Returns an order (n_nodes,) in which adjacent nodes tend to be close.

    Nodes get random labels, and are sorted by the minimum label within two hops, then one hop.
    """
    labels = [np.random.default_rng(0).permutation(graph.shape[0]).astype(np.int32)]
    columns = np.pad(graph.indices, (0, 1))  # keeps `reduceat` in bounds for trailing empty rows
    for _ in range(2):
        neighbor_minima = np.minimum.reduceat(labels[-1].take(columns), graph.indptr[:-1])
        labels.append(np.minimum(labels[-1], neighbor_minima))
    return np.lexsort(labels)
