"""Fixes the signs of eigenvectors, which a solver leaves arbitrary."""

from tsne_init._util import tracing
from tsne_init._util.inputs import Array

MIN_RELATIVE_SKEW = 1e-3


def fix_signs(y: Array) -> Array:
    """Gives each column a positive skew or, if it is symmetric, a positive first large entry."""
    xp, max_abs = tracing.get_namespace(y), abs(y).max(0, keepdims=True)
    scaled = y / xp.where(max_abs > 0, max_abs, 1)
    cubes = scaled * scaled * scaled
    skews, first_large = cubes.sum(0), y[(abs(scaled) >= 0.5).argmax(0), xp.arange(y.shape[1])]
    is_skewed = abs(skews) > MIN_RELATIVE_SKEW * abs(cubes).sum(0)
    return y * xp.sign(xp.where(is_skewed, skews, first_large))[None]
