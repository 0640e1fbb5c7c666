"""Estimates the local intrinsic dimension of the data from P alone."""

import jax
import numpy as np

from tsne_init._affinity.affinities import Affinities
from tsne_init._affinity.on_devices import is_large_on_accelerator
from tsne_init._util import tracing
from tsne_init._util.inputs import Array

SAMPLE_SIZE = 256  # edges
MAX_EXCESS_DIMENSION = 2.0  # over n_components; up to here, unfolding the data early pays off


def is_low_dimensional(p: Affinities, n_components: int) -> Array:
    """Returns whether a sparse P describes curves, sheets or other data that can be unfolded."""
    return not p.is_dense and estimate_dimension(p) < n_components + MAX_EXCESS_DIMENSION


def estimate_dimension(p: Affinities) -> Array:
    """Returns the dimension in which a random walk on a sparse P would diffuse as fast as it does.

    In d dimensions, a walk returns to its origin after t steps with a probability proportional to
    t^(−d / 2). That probability is Σ_k p_ik² for t = 2, and the mean over neighbors j of
    Σ_k p_ik p_jk for t = 3. Without self-loops the estimate is too high, by about 0.4 at a
    perplexity of 30 and by more at a lower one.
    """
    p = p if is_large_on_accelerator(p) else tracing.to_host(p)
    gather = gather_rows_on_device if is_large_on_accelerator(p) else _gather_rows
    rng = np.random.default_rng(0)
    rows = rng.integers(p.n, size=SAMPLE_SIZE).astype(np.int32)
    columns, weights = tracing.to_host(gather(p, rows))
    xp, samples = tracing.get_namespace(weights), np.arange(SAMPLE_SIZE)
    slots = (xp.cumsum(weights, 1) >= rng.random((SAMPLE_SIZE, 1))).argmax(1)
    neighbor_columns, neighbor_weights = tracing.to_host(gather(p, columns[samples, slots]))
    # After sorting both rows together, the entries of a common column are adjacent.
    all_columns = xp.concatenate([columns, neighbor_columns], 1)
    order = xp.argsort(all_columns, 1)
    all_columns = xp.take_along_axis(all_columns, order, 1)
    all_weights = xp.take_along_axis(xp.concatenate([weights, neighbor_weights], 1), order, 1)
    is_common = all_columns[:, 1:] == all_columns[:, :-1]
    three_steps = (is_common * all_weights[:, 1:] * all_weights[:, :-1]).sum(1)
    ratios = three_steps / xp.maximum(xp.square(weights).sum(1), 1e-30)
    return 2 * xp.log(xp.maximum(ratios.mean(), 1e-30)) / np.log(2 / 3)


def _gather_rows(p: Affinities, rows: Array) -> tuple[Array, Array]:
    """Returns the rows' columns and normalized weights, cut at twice the mean row length."""
    xp, chunk_count = tracing.get_namespace(p), len(p.rows)
    chunks = xp.searchsorted(p.rows, rows)[:, None] + np.arange(-(-2 * chunk_count // p.n))[None]
    is_in_row = (chunks < chunk_count) & (p.rows.take(chunks, mode="clip") == rows[:, None])
    weights = (p.weights.take(chunks, 0, mode="clip") * is_in_row[..., None]).reshape(len(rows), -1)
    columns = p.columns.take(chunks, 0, mode="clip").reshape(len(rows), -1)
    weights = weights / xp.maximum(weights.sum(1, keepdims=True), 1e-30)
    return xp.where(weights > 0, columns, -1), weights


gather_rows_on_device = jax.jit(_gather_rows)
