"""Conditional probabilities p(j | i) ∝ exp(-β d²), with each β calibrated to a perplexity."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from tsne_init._util import parallel, tracing
from tsne_init._util.inputs import Array

NEIGHBORS_PER_PERPLEXITY = 3
ENTROPY_TOLERANCE = 1e-5
MAX_ITERATIONS = 60
# These apply to log β, after `_initialize_solver` has normalized the distances.
INITIAL_LOG_BETA, BRACKET_RADIUS, MIN_BRACKET_WIDTH, MAX_NEWTON_STEP = 1.2, 28, 1e-4, 4


def count_neighbors(perplexities: Sequence[float], max_count: int) -> int:
    """Returns the number of neighbors k that a sparse P uses for these perplexities."""
    return min(max(int(NEIGHBORS_PER_PERPLEXITY * max(perplexities)), 2), max_count)


def calibrate_in_parallel(
    squared_distances: np.ndarray, perplexities: Sequence[float]
) -> np.ndarray:
    """Runs `calibrate_rows` on all cores. A row without a finite distance gets zeros."""
    probabilities = np.zeros(squared_distances.shape, np.float32)

    def fill_rows(rows: slice) -> None:
        has_neighbors = np.isfinite(squared_distances[rows]).any(1)
        subset = slice(None) if has_neighbors.all() else has_neighbors
        probabilities[rows][subset] = calibrate_rows(squared_distances[rows][subset], perplexities)

    batches = parallel.make_slices(len(probabilities), 2**17 // probabilities.shape[1])
    parallel.map_threaded(fill_rows, batches, "perplexity")
    return probabilities


def calibrate_rows(squared_distances: Array, perplexities: Sequence[float]) -> Array:
    """Returns p(j | i) (n_samples, k), averaged over the perplexities.

    An infinite distance gets probability 0. If a row cannot reach a perplexity, because it has too
    many ties or too few neighbors, it gets the limit: uniform over the nearest, or over all.
    """
    solve = _solve_traced if isinstance(squared_distances, jax.Array) else _solve_on_host
    return sum(
        solve(_initialize_solver(squared_distances, perplexity), math.log(perplexity))
        for perplexity in perplexities
    ) / len(perplexities)


class _SolverState(NamedTuple):
    """Newton's method on each row's log β, safeguarded by the bracket [lower, upper]."""

    distances: Array  # (n_samples, k), squared, minus the row's minimum, and normalized
    log_beta: Array
    lower: Array
    upper: Array


def _initialize_solver(squared_distances: Array, perplexity: float) -> _SolverState:
    xp = tracing.get_namespace(squared_distances)
    shifted = squared_distances - squared_distances.min(1, keepdims=True)
    # Dividing by the distance of rank `perplexity` brings β near 1 for any data.
    ordered = xp.sort(xp.where(xp.isinf(shifted), 0, shifted), axis=1)
    rank = xp.minimum(xp.isinf(shifted).sum(1) + int(perplexity), shifted.shape[1] - 1)
    unit = xp.take_along_axis(ordered, rank[:, None], 1)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        distances = xp.where(shifted == 0, 0, xp.minimum(shifted / unit, 1e15)).astype(np.float32)
    log_beta = xp.full(len(distances), INITIAL_LOG_BETA, np.float32)
    radius = xp.where(unit[:, 0] == 0, 0, BRACKET_RADIUS).astype(np.float32)
    return _SolverState(distances, log_beta, log_beta - radius, log_beta + radius)


def _update_solver(state: _SolverState, target_entropy: float) -> tuple[Array, Array, _SolverState]:
    """Returns the probabilities at the current β, a mask of converged rows, and the next state."""
    xp, (distances, log_beta, lower, upper) = tracing.get_namespace(state), state
    energy = xp.minimum(distances * xp.exp(log_beta)[:, None], 200)
    weights = xp.exp(-energy)
    total, weighted_energy = weights.sum(1), weights * energy
    mean_energy = weighted_energy.sum(1) / total
    error = xp.log(total) + mean_energy - target_entropy
    is_converged = (abs(error) < ENTROPY_TOLERANCE) | (upper - lower < MIN_BRACKET_WIDTH)
    slope = xp.maximum(xp.vecdot(weighted_energy, energy) / total - mean_energy**2, 1e-6)
    lower, upper = xp.where(error > 0, log_beta, lower), xp.where(error > 0, upper, log_beta)
    proposal = log_beta + xp.clip(error / slope, -MAX_NEWTON_STEP, MAX_NEWTON_STEP)
    proposal = xp.where((lower < proposal) & (proposal < upper), proposal, (lower + upper) / 2)
    weights /= total[:, None]
    log_beta = xp.where(is_converged, log_beta, proposal)
    return weights, is_converged, _SolverState(distances, log_beta, lower, upper)


def _solve_on_host(state: _SolverState, target_entropy: float) -> np.ndarray:
    result, rows = np.empty(state.distances.shape, np.float32), np.arange(len(state.distances))
    for iteration in range(1, MAX_ITERATIONS + 1):
        probabilities, is_done, state = _update_solver(state, target_entropy)
        is_done |= iteration == MAX_ITERATIONS
        result[rows[is_done]] = probabilities[is_done]
        if is_done.all():
            break
        if is_done.any():
            rows, state = rows[~is_done], _SolverState(*(array[~is_done] for array in state))
    return result


def _solve_traced(state: _SolverState, target_entropy: float) -> Array:
    state = jax.lax.fori_loop(
        0, MAX_ITERATIONS // 2, lambda _, state: _update_solver(state, target_entropy)[2], state
    )
    return _update_solver(state, target_entropy)[0]
