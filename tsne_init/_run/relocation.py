"""Initial positions for free samples among fixed ones, so that each new class forms one cluster."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import cg
from scipy.spatial import KDTree

# A free sample is misplaced if its long edges to free samples, or to any, exceed these fractions
# of its affinity. The length is relative to the embedding's RMS radius.
MAX_LONG_FREE_FRACTION, MAX_LONG_FRACTION, LONG_EDGE_LENGTH = 0.25, 0.9, 0.1
DAMPING, SOLVER_MAX_ITER = 1e-4, 200
MIN_CLASS_SIZE, DENSITY_NEIGHBORS = 10, 10
MIN_FIXED_FRACTION = 0.05  # fewer fixed samples are landmarks, and define no known classes
CANDIDATE_COUNT = 2000  # centers that are tried for a new class
MAX_OVERLAP = 0.02  # the fixed samples that a new class may cover, relative to its size


def relocate_free_samples(graph: sparse.csr_array, y: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Returns y (n_samples, n_components), with each new class contracted in an empty region."""
    degrees = graph.sum(1).astype(np.float64)
    rows, columns = graph.tocoo().coords
    lengths = np.linalg.norm(y[rows] - y[columns], axis=1)
    long_weights = graph.data * (lengths > LONG_EDGE_LENGTH * y.var(0).sum() ** 0.5)
    is_misplaced = np.bincount(rows, long_weights, len(y)) > MAX_LONG_FRACTION * degrees
    free_weights = np.bincount(rows, long_weights * ~fixed[columns], len(y))
    is_misplaced |= free_weights > MAX_LONG_FREE_FRACTION * degrees
    classes = _find_new_classes(graph, degrees, fixed)
    for members in classes:
        is_misplaced[members] = True
    y = _solve_harmonic_positions(graph, degrees, y, np.flatnonzero(is_misplaced & ~fixed))
    return _move_to_unoccupied_positions(y, fixed, classes) if classes else y


def _find_new_classes(
    graph: sparse.csr_array, degrees: np.ndarray, fixed: np.ndarray
) -> list[np.ndarray]:
    """Returns connected sets of free samples with few fixed neighbors, the largest first."""
    if fixed.sum() <= max(DENSITY_NEIGHBORS, MIN_FIXED_FRACTION * len(fixed)):
        return []
    # In a known class, the fixed neighbors hold about `fixed.mean()` of the affinity.
    samples = np.flatnonzero(~fixed & (graph @ fixed < fixed.mean() / 3 * degrees))
    subgraph = graph[samples][:, samples]
    if not subgraph.nnz:
        return []
    labels = csgraph.connected_components(subgraph >= subgraph.data.mean(), directed=False)[1]
    sizes = np.bincount(labels)
    order = np.argsort(-sizes, kind="stable")
    return [samples[labels == label] for label in order[sizes[order] >= MIN_CLASS_SIZE]]


def _solve_harmonic_positions(
    graph: sparse.csr_array, degrees: np.ndarray, y: np.ndarray, samples: np.ndarray
) -> np.ndarray:
    """Returns a copy of y in which each of `samples` lies at the weighted mean of its neighbors."""
    y = y.copy()
    if len(samples):
        roots = degrees[samples, None] ** 0.5
        inverse_roots = sparse.diags_array(1 / roots[:, 0])
        weights = inverse_roots @ graph[samples]
        # Without damping, a component that has no other neighbor would collapse to one point.
        laplacian = (1 + DAMPING) * sparse.eye_array(len(samples))
        laplacian -= weights[:, samples] @ inverse_roots
        residuals = weights @ y - roots * y[samples]
        moves = [cg(laplacian, residual, maxiter=SOLVER_MAX_ITER)[0] for residual in residuals.T]
        y[samples] += np.column_stack(moves) / roots
    return y


def _move_to_unoccupied_positions(
    y: np.ndarray, fixed: np.ndarray, classes: list[np.ndarray]
) -> np.ndarray:
    """Moves each class to the nearest ball that can hold it at the density of the fixed samples."""
    tree, rng, n_components = KDTree(y[fixed]), np.random.default_rng(0), y.shape[1]
    neighbor_distances = tree.query(tree.data[:: -(-tree.n // 1000)], [DENSITY_NEIGHBORS + 1])[0]
    directions = rng.normal(size=(CANDIDATE_COUNT, n_components))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    balls: list[tuple[np.ndarray, float]] = []
    for members in classes:
        center, volume = y[members].mean(0), len(members) / DENSITY_NEIGHBORS
        radius = float(np.median(neighbor_distances)) * volume ** (1 / n_components)
        max_distance = np.ptp(y, axis=0).max() + 2 * radius + sum(r for _, r in balls[:2])
        distances = np.linspace(0, max_distance, CANDIDATE_COUNT)
        candidates = center + distances[:, None] * directions
        overlap_count = min(int(MAX_OVERLAP * len(members)) + 1, tree.n)
        is_unoccupied = tree.query(candidates, [overlap_count])[0][:, 0] > radius
        for other_center, other_radius in balls:
            is_unoccupied &= (
                np.linalg.norm(candidates - other_center, axis=1) > radius + other_radius
            )
        balls.append((candidates[is_unoccupied.argmax()], radius))
        offsets = y[members] - center
        y[members] = balls[-1][0] + offsets * min(1, radius / 2 / (offsets.std() or 1))
    return y
