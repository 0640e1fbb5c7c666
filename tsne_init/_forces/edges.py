"""Sums over the edges of P. JAX arrays are summed in JAX, and NumPy arrays without compilation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tsne_init._affinity.affinities import BATCH_ENTRIES, Affinities
from tsne_init._affinity.on_devices import is_large_on_accelerator
from tsne_init._forces import pairs
from tsne_init._forces.kernel import Kernel
from tsne_init._util import parallel, tracing
from tsne_init._util.inputs import Array

LONG_EDGE_LENGTH = 0.25  # relative to the embedding's RMS radius
SAMPLED_ENTRIES = 2**17


def compute_kl(
    p: Affinities, y: Array, z: Array, kernel: Kernel, mesh: Mesh | None = None
) -> Array:
    """Returns KL(P ‖ Q), given the normalization `z` of Q."""
    xp = tracing.get_namespace(p, y)

    def compute_terms(weights: Array, squared_distances: Array) -> Array:
        # The factor n reduces cancellation between the logarithms. NumPy's `log1p` is slower.
        energy = kernel.power * xp.log(1 + squared_distances / kernel.width)
        return weights * (energy + xp.log(xp.maximum(p.n * weights, 1e-30)))

    return sum_over_edges(compute_terms, p, y, mesh) + xp.log(z / p.n)


def compute_energy(p: Affinities, y: Array, kernel: Kernel, mesh: Mesh | None = None) -> Array:
    """Returns −Σ p log w: the term of the KL divergence that exaggeration multiplies."""
    return sum_over_edges(lambda w, squared: w * kernel.compute_energy(squared), p, y, mesh)


def compute_long_edge_fraction(p: Affinities, y: Array, length: float = LONG_EDGE_LENGTH) -> Array:
    """Returns the sum of P over edges longer than `length` times the embedding's RMS radius."""
    threshold = length**2 * y.var(1).sum()
    return sum_over_edges(lambda weights, squared: weights * (squared > threshold), p, y)


def sample_edges(p: Affinities) -> tuple[Affinities, Array]:
    """Returns evenly spaced chunks of P, scaled to sum to 1, and the factor by which they were."""
    stride = max(p.weights.size // SAMPLED_ENTRIES, 1)
    if is_large_on_accelerator(p):
        entries = jax.jit(_slice_entries, static_argnums=1)(p, stride)
    else:
        entries = _slice_entries(p if p.is_dense else tracing.to_host(p), stride)
    weights, rows, columns = tracing.to_host(entries)
    xp = tracing.get_namespace(weights)
    factor = 1 / xp.maximum(weights.sum(), 1e-30)
    return Affinities(p.n, factor * weights, columns, rows[:, 0]), factor


def _slice_entries(p: Affinities, stride: int) -> list[Array]:
    return [array[::stride] for array in p.entries()]


def sum_over_edges(
    term: Callable[[Array, Array], Array], p: Affinities, y: Array, mesh: Mesh | None = None
) -> Array:
    """Returns Σ term(p_ij, ‖y_i − y_j‖²). `term` must be zero where p_ij is."""

    def compute_terms(weights: Array, rows: Array, columns: Array) -> Array:
        ends = ((axis.take(rows, mode="clip"), axis.take(columns, mode="clip")) for axis in y)
        return term(weights, sum((a - b) ** 2 for a, b in ends))

    if tracing.get_namespace(p, y) is np:
        weights, rows, columns = p.entries()

        def sum_batch(batch: slice) -> float:
            terms = compute_terms(weights[batch], rows[batch], columns[batch].astype(np.intp))
            return float(terms.sum())

        batches = parallel.make_slices(len(weights), BATCH_ENTRIES // weights.shape[1])
        return sum(parallel.map_threaded(sum_batch, batches))
    if p.is_dense:
        return pairs.sum_over_pairs(
            lambda squared, start: term(pairs.slice_tile(p.weights, start, mesh), squared), y
        )
    y = jnp.asarray(y)
    # The barrier keeps the terms in one fused loop, which a fused reduction would split.
    return jax.lax.optimization_barrier(compute_terms(*p.entries())).sum()
