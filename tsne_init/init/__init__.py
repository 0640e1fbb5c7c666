"""Initializations of the embedding.

An initialization is any function `(key, x, affinities, n_components) -> (n_samples, n_components)`,
where `key` is a JAX PRNG key and `x` is the data, dense or sparse, or None for precomputed input.
For dense data, these work under `jax.jit` and `jax.vmap`; the spectral and multilevel ones then use
a host callback.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.plan import MULTILEVEL_THRESHOLD
from tsne_init._forces.kernel import Kernel
from tsne_init._util import inputs, tracing
from tsne_init._util.inputs import Array, Data
from tsne_init.init import _multilevel, _pca, _spectral
from tsne_init.init._signs import fix_signs

type InitFn = Callable[[jax.Array, Data | None, Affinities, int], ArrayLike]

INITIAL_STD = 1e-4
NOISE_SCALE = 0.01  # for a constant component, relative to the first component

__all__ = [
    "STARTS",
    "auto",
    "laplacian",
    "multilevel",
    "normlaplacian",
    "pca",
    "random",
    "rescale",
    "spca",
]


def auto(
    key: jax.Array,
    x: Data | None,
    affinities: Affinities,
    n_components: int,
    *,
    dof: float = 1.0,
    alpha: float | None = None,
) -> Array:
    """The default: `multilevel` above 500 samples, if P is sparse.

    Otherwise it is `pca`, or without features `laplacian`.

    Args:
      key: A JAX PRNG key.
      x: The data (n_samples, n_features), or None.
      affinities: The affinity matrix P.
      n_components: The number of dimensions of the embedding.
      dof: As for `tsne`, which passes its own value.
      alpha: As for `tsne`, which passes its own value.

    Returns:
      The initialization (n_samples, n_components).
    """
    is_large = (
        affinities is not None and affinities.n > MULTILEVEL_THRESHOLD and not affinities.is_dense
    )
    if is_large:
        return multilevel(key, x, affinities, n_components, dof=dof, alpha=alpha)
    return (laplacian if x is None else pca)(key, x, affinities, n_components)


def multilevel(
    key: jax.Array,
    x: Data | None,
    affinities: Affinities,
    n_components: int,
    *,
    dof: float = 1.0,
    alpha: float | None = None,
) -> Array:
    """An embedding of about 500 groups of samples, interpolated back onto the samples.

    The groups form by merging along the heaviest edges of P. With features, they start from the
    principal components of their centroids, and long-range affinities between the centroids guide
    their arrangement, unless that fits P worse.

    Args:
      key: Draws the positions within each group.
      x: The data (n_samples, n_features), or None.
      affinities: The affinity matrix P.
      n_components: The number of dimensions of the embedding.
      dof: As for `tsne`, which passes its own value.
      alpha: As for `tsne`, which passes its own value.

    Returns:
      A pre-optimized initialization (n_samples, n_components) with a standard deviation of 3.
    """
    embed = functools.partial(
        _multilevel.compute_multilevel_embedding,
        n_components=n_components,
        kernel=Kernel.from_options(dof, alpha),
    )
    shape, seed = (affinities.n, n_components), jax.random.key_data(key)
    if not tracing.is_traced(seed, affinities, x):  # P may stay on its accelerator
        return embed(np.asarray(seed), affinities, x)
    if tracing.is_traced(x):
        return tracing.call_on_host(embed, shape, seed, affinities, x)
    return tracing.call_on_host(functools.partial(embed, x=x), shape, seed, affinities)


def random(key: jax.Array, x: Data | None, affinities: Affinities, n_components: int) -> Array:
    """Independent N(0, 1e-4²) coordinates.

    Args:
      key: Draws the coordinates.
      x: Gives n_samples if `affinities` is None.
      affinities: Gives n_samples.
      n_components: The number of dimensions of the embedding.

    Returns:
      The initialization (n_samples, n_components).
    """
    n = np.shape(x)[0] if affinities is None else affinities.n  # type: ignore[arg-type]
    return INITIAL_STD * _sample_normal(key, (n, n_components))


def pca(key: jax.Array, x: Data | None, affinities: Affinities, n_components: int) -> Array:
    """The principal components, scaled so that the first has a standard deviation of 1e-4.

    Samples whose distance from the center exceeds 10 times its 98% quantile are clipped first, or
    the components would describe only those outliers.

    Args:
      key: Draws small noise for components beyond the rank of `x`.
      x: The data (n_samples, n_features).
      affinities: Unused.
      n_components: The number of dimensions of the embedding.

    Returns:
      The initialization (n_samples, n_components).
    """
    if x is None:
        raise ValueError('a PCA initialization requires features, got x=None. Use init="auto"')
    scores = _pca.compute_scores(x if tracing.is_traced(x) else inputs.as_matrix(x), n_components)
    return rescale(_perturb_constant_components(key, scores))


def spca(key: jax.Array, x: Data | None, affinities: Affinities, n_components: int) -> Array:
    """The principal components, each scaled to a standard deviation of 1e-4.

    Args:
      key: Draws noise for components beyond the rank of `x`.
      x: The data (n_samples, n_features).
      affinities: Unused.
      n_components: The number of dimensions of the embedding.

    Returns:
      The initialization (n_samples, n_components).
    """
    return rescale(pca(key, x, affinities, n_components), each=True)


def laplacian(key: jax.Array, x: Data | None, affinities: Affinities, n_components: int) -> Array:
    """Laplacian eigenmaps: the leading nontrivial unit eigenvectors of D⁻¹ P, for degrees D.

    Args:
      key: Draws small noise for components beyond the size of the graph.
      x: Unused.
      affinities: The affinity matrix P. Its connected components are embedded apart.
      n_components: The number of dimensions of the embedding.

    Returns:
      The initialization (n_samples, n_components).
    """
    return _initialize_spectrally(key, affinities, n_components, normalized=False)


def normlaplacian(
    key: jax.Array, x: Data | None, affinities: Affinities, n_components: int
) -> Array:
    """The lowest nontrivial unit eigenvectors of the normalized Laplacian I − D^(-1/2) P D^(-1/2).

    Args:
      key: Draws small noise for components beyond the size of the graph.
      x: Unused.
      affinities: The affinity matrix P. Its connected components are embedded apart.
      n_components: The number of dimensions of the embedding.

    Returns:
      The initialization (n_samples, n_components).
    """
    return _initialize_spectrally(key, affinities, n_components, normalized=True)


def rescale(y: Data, spread: float = INITIAL_STD, *, each: bool = False) -> Array:
    """Centers and scales a custom initialization.

    Args:
      y: (n_samples, n_components).
      spread: The standard deviation of the first column of the output.
      each: Whether to scale each column to `spread`, instead of all by the same factor.

    Returns:
      The initialization, in float32.
    """
    array = y if tracing.is_traced(y) else inputs.to_dense(inputs.as_matrix(y, "y")).astype(float)
    xp = tracing.get_namespace(array)
    array = array - xp.mean(array, 0, keepdims=True)
    max_abs = abs(array).max()
    array /= xp.where(max_abs > 0, max_abs, 1)
    deviations = array.std(0, keepdims=True)
    if not each:
        deviations = xp.where(deviations[0, 0] > 0, deviations[0, 0], array.std())
    return (spread * array / xp.where(deviations > 0, deviations, 1)).astype(np.float32)


STARTS: dict[str, InitFn] = {
    init_fn.__name__: init_fn
    for init_fn in (auto, multilevel, random, pca, spca, laplacian, normlaplacian)
}


def _sample_normal(key: jax.Array, shape: tuple[int, ...]) -> Array:
    return tracing.to_host(jax.random.normal(key, shape, np.float32))


def _initialize_spectrally(
    key: jax.Array, p: Affinities, n_components: int, *, normalized: bool
) -> Array:
    def compute_vectors(p: Affinities) -> np.ndarray:
        return fix_signs(
            _spectral.compute_spectral_embedding(p.to_scipy(), n_components, normalized=normalized)
        )

    return _perturb_constant_components(
        key, tracing.call_on_host(compute_vectors, (p.n, n_components), p)
    )


def _perturb_constant_components(key: jax.Array | None, y: Array) -> Array:
    """Replaces zero columns by noise, since the gradient along them would stay zero."""
    if key is None or not (tracing.is_traced(y) or not y.any(0).all()):
        return y
    noise = _sample_normal(key, y.shape)
    xp, std = tracing.get_namespace(y, noise), y[:, 0].std()
    return xp.where(y.any(0, keepdims=True), y, NOISE_SCALE * xp.where(std > 0, std, 1) * noise)
