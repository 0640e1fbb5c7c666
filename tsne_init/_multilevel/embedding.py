"""Exact t-SNE of the groups: the sets of samples that form the coarsest level of a `Hierarchy`.

Each group repels as all of its samples would. Optional *global affinities* between distant groups
improve the arrangement of clusters, but prevent a 1-D or 2-D manifold from unfolding.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from tsne_init._descent import optimizer
from tsne_init._descent.schedule import MAX_UPDATE_NORM
from tsne_init._forces.kernel import Kernel
from tsne_init._multilevel.hierarchy import Hierarchy
from tsne_init._util import parallel

MAX_EMBEDDED_GROUPS = 1500  # if P has more connected components, the smallest are not moved
ITERATIONS, MOMENTUM, INITIAL_STD = 150, 0.8, 0.01
ANNEALING_INTERVAL = (0.05, 0.7)  # as fractions of the iterations
EXAGGERATION = 24.0
GLOBAL_EXAGGERATION = 4.0  # lower, to preserve the arrangement that the global affinities give
GLOBAL_FRACTIONS = (0.5, 0.05)  # of the global affinities in P, before and after the annealing
DIFFUSION_STEPS = 30
# A group lies on a path if its two largest edges hold `MIN_PATH_FRACTION` of its affinity. t-SNE's
# attraction decreases beyond a distance of 1, so path edges get a quadratic penalty as well.
MIN_PATH_FRACTION, MIN_PATH_EDGE_FRACTION, PATH_PENALTY = 0.8, 0.01, 0.25
MAX_GLOBAL_KL_RATIO = 1.03
OUTPUT_STD = 3.0


class GroupProblem(NamedTuple):
    p: np.ndarray  # (n_groups, n_groups): affinities between groups, with a zero diagonal
    weights: np.ndarray  # (n_groups, 1): the fraction of the samples in each group
    kernel: Kernel


def embed_hierarchy(
    hierarchy: Hierarchy,
    y0: np.ndarray,
    kernel: Kernel,
    rng: np.random.Generator,
    global_affinities: np.ndarray | None = None,
) -> np.ndarray:
    """Embeds the groups, and returns the samples' positions at a standard deviation of 3.

    Args:
      hierarchy: The coarsened graph of P.
      y0: The groups' initialization (n_groups, n_components), at any scale.
      kernel: The kernel of the embedding.
      rng: Draws the positions within a group.
      global_affinities: (n_groups, n_groups) or None. The groups are embedded with and without
        them, and they are used if the KL divergence is at most `MAX_GLOBAL_KL_RATIO` times higher.
    """
    y = standardize_positions(y0)
    indices = np.argsort(-hierarchy.sizes, kind="stable")[:MAX_EMBEDDED_GROUPS]
    sizes = hierarchy.sizes[indices]
    p = _normalize_affinities(hierarchy.graph[indices][:, indices].toarray())
    problem = GroupProblem(p, (sizes / sizes.sum())[:, None], kernel)
    if p.any():
        optimize = functools.partial(_optimize_groups, problem, INITIAL_STD * y[indices])
        candidates: list[np.ndarray | None] = [None]
        if global_affinities is not None:
            candidates.append(_normalize_affinities(global_affinities[np.ix_(indices, indices)]))
        with parallel.open_thread_pool() as executor:
            best, *global_results = executor.map(optimize, candidates)
        max_kl = MAX_GLOBAL_KL_RATIO * compute_group_kl(problem, best)
        if global_results and compute_group_kl(problem, global_results[0]) <= max_kl:
            best = global_results[0]
        y[indices] = standardize_positions(best)
    return OUTPUT_STD * standardize_positions(hierarchy.prolong_positions(y, rng))


def standardize_positions(y: np.ndarray) -> np.ndarray:
    y = y - y.mean(0, dtype=np.float64)
    return (y / (y.std() or 1)).astype(np.float32)


def compute_group_kl(problem: GroupProblem, y: np.ndarray) -> float:
    p, weights, kernel = problem
    q = weights * kernel.compute_similarity(_compute_base_matrix(y, kernel)) * weights.T
    return float((p[p > 0] * np.log(p[p > 0] / q[p > 0] * q.sum())).sum())


def compute_group_gradient(problem: GroupProblem, y: np.ndarray, exaggeration: float) -> np.ndarray:
    """Returns the gradient (n_groups, n_components) of the KL divergence, for an exaggerated P."""
    p, weights, kernel = problem
    base, homogeneous = _compute_base_matrix(y, kernel), np.hstack([y, np.ones_like(y[:, :1])])
    similarities = kernel.compute_similarity(base)
    z = weights.T @ similarities @ weights
    # With a column of ones, one product gives both Σ c y_j and Σ c.
    sums = exaggeration * ((p * base) @ homogeneous)
    sums -= weights / z * ((similarities * base) @ (weights * homogeneous))
    return kernel.gradient_factor * (sums[:, -1:] * y - sums[:, :-1])


def _optimize_groups(
    problem: GroupProblem, y: np.ndarray, global_p: np.ndarray | None
) -> np.ndarray:
    early_exaggeration = EXAGGERATION if global_p is None else GLOBAL_EXAGGERATION
    # The default learning rate, n / (4 × exaggeration), for groups of unequal weight.
    learning_rates = 1 / (4 * (problem.weights + problem.p.sum(1, keepdims=True)))
    path_laplacian = problem.kernel.gradient_factor * _make_path_laplacian(problem.p)
    if global_p is None:
        y = _diffuse_and_standardize(problem.p, y)
    velocity, gains = np.zeros_like(y), np.ones_like(y)
    annealing_progress = np.interp(np.arange(ITERATIONS) / ITERATIONS, ANNEALING_INTERVAL, (0, 1))
    blended_problem, previous_progress = problem, None
    for progress in annealing_progress.tolist():
        if global_p is not None and progress != previous_progress:
            fraction = float(np.interp(progress, (0, 1), GLOBAL_FRACTIONS))
            previous_progress = progress
            blended_problem = problem._replace(p=(1 - fraction) * problem.p + fraction * global_p)
        exaggeration = early_exaggeration ** (1 - progress)
        gradient = compute_group_gradient(blended_problem, y, exaggeration)
        gradient += exaggeration * (path_laplacian @ y)
        gains = optimizer.update_gains(gradient, velocity, gains)
        velocity = optimizer.update_velocity(
            gradient,
            velocity,
            gains,
            learning_rate=learning_rates / exaggeration,
            momentum=MOMENTUM,
        )
        velocity = optimizer.clip_update_norms(velocity.T, MAX_UPDATE_NORM).T
        y = y + velocity - (problem.weights * y).sum(0)  # float32 is most precise near 0
    return y


def _make_path_laplacian(p: np.ndarray) -> sparse.csr_array:
    """Returns the Laplacian of the path edges, weighted by degree so that light ones count too."""
    degrees, top_two = p.sum(1, keepdims=True), np.partition(p, -2, axis=1)[:, -2:]
    is_on_path = top_two.sum(1, keepdims=True) > MIN_PATH_FRACTION * degrees
    is_path_edge = is_on_path & (p >= np.maximum(top_two[:, :1], MIN_PATH_EDGE_FRACTION * degrees))
    weights = PATH_PENALTY * np.minimum(degrees, degrees.T) * (is_path_edge & is_path_edge.T)
    return csgraph.laplacian(sparse.csr_array(weights)).tocsr()


def _diffuse_and_standardize(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Smooths y by diffusion on P, and gives all components the same variance.

    The second component of a straight 1-D manifold is noise, from which many short folds would grow
    and break. After diffusion it varies slowly, which gives a few wide folds.
    """
    degrees = p.sum(1, keepdims=True)
    transitions = p / np.where(degrees > 0, degrees, 1)
    for _ in range(DIFFUSION_STEPS):
        y = y + (transitions @ y - (degrees > 0) * y) / 2
    return INITIAL_STD * np.column_stack([standardize_positions(column) for column in y.T])


def _compute_base_matrix(y: np.ndarray, kernel: Kernel) -> np.ndarray:
    """Returns `kernel.compute_base` for all pairs, with a zero diagonal, from one product."""
    y = y / kernel.width**0.5
    norms, ones = np.vecdot(y, y)[:, None], np.ones_like(y[:, :1])
    base = 1 / (np.hstack([y, ones, norms + 1]) @ np.hstack([-2 * y, norms, ones]).T)
    np.fill_diagonal(base, 0)
    return base


def _normalize_affinities(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix * (1 - np.eye(len(matrix), dtype=np.float32))
    return matrix / (matrix.sum() or 1)
