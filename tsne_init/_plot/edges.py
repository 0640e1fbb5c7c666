"""Finds and draws the strong edges of P that an embedding has stretched."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tsne_init._affinity.affinities import BATCH_ENTRIES, Affinities
from tsne_init._affinity.pruning import THRESHOLD_SAMPLE_SIZE, estimate_weight_threshold
from tsne_init._util import extras, parallel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STRONG_MASS = 0.5  # the strong edges are the heaviest ones that sum to this
MIN_STRETCH = 10  # times the median length of a strong edge
MAX_EDGE_COUNT = 1000
OPAQUE_EDGE_COUNT = 60  # more edges are drawn with transparency, so that bundles stand out


def find_stretched_edges(p: Affinities, y: np.ndarray) -> np.ndarray:
    """Returns the endpoints (n_edges, 2) of the stretched strong edges.

    If there are more than `MAX_EDGE_COUNT`, they are sampled in proportion to weight × length².
    Taking the largest would show only the widest gap. P is read in batches, to bound the memory.
    """
    weights, rows, columns = np.broadcast_arrays(*jax.device_get(p).entries())

    def compute_lengths(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.linalg.norm(y[sources] - y[targets], axis=-1)

    sample = slice(None, None, max(weights.size // THRESHOLD_SAMPLE_SIZE, 1))
    min_weight = estimate_weight_threshold(weights, STRONG_MASS)
    is_strong = weights[sample] >= min_weight
    lengths = compute_lengths(rows[sample][is_strong], columns[sample][is_strong])
    min_length = MIN_STRETCH * np.median(lengths[lengths > 0]) if lengths.any() else 0

    edges, scores, rng = np.empty((0, 2), np.intp), np.empty(0), np.random.default_rng(0)
    for batch in parallel.make_slices(len(weights), 8 * BATCH_ENTRIES // weights.shape[1]):
        is_strong = (weights[batch] >= min_weight) & (rows[batch] < columns[batch])
        endpoints = np.column_stack([rows[batch][is_strong], columns[batch][is_strong]])
        lengths = compute_lengths(*endpoints.T)
        is_stretched = lengths > min_length
        energies = (weights[batch][is_strong] * np.square(lengths))[is_stretched]
        # Weighted reservoir sampling: keep the largest weights divided by exponential variates.
        scores = np.concatenate([scores, energies / rng.exponential(size=len(energies))])
        best = np.argsort(-scores, kind="stable")[:MAX_EDGE_COUNT]
        edges, scores = np.concatenate([edges, endpoints[is_stretched]])[best], scores[best]
    return edges


def draw_edges(ax: "Axes", segments: np.ndarray) -> None:
    """Draws `segments` (n_edges, 2, n_dimensions) above the points."""
    if segments.shape[2] == 3:
        collection_class = extras.import_optional(
            "mpl_toolkits.mplot3d.art3d", "plot"
        ).Line3DCollection
    else:
        collection_class = extras.import_optional("matplotlib.collections", "plot").LineCollection
    alpha = min((OPAQUE_EDGE_COUNT / max(len(segments), 1)) ** 0.6, 1)
    style: dict[str, Any] = {"colors": "black", "linewidths": 0.4 + 0.6 * alpha, "alpha": alpha}
    if len(segments):
        ax.add_collection(collection_class(segments, zorder=1.5, **style), autolim=False)
