"""Principal components for an initialization: robust to outliers, with deterministic signs."""

import jax.numpy as jnp
from scipy import sparse

from tsne_init._decomposition import RANK_TOLERANCE, fit_pca
from tsne_init._search import products, scaler
from tsne_init._util import tracing
from tsne_init._util.inputs import Array, Matrix
from tsne_init.init._signs import fix_signs

# A sample whose norm exceeds OUTLIER_FACTOR times this quantile of all norms is clipped to it.
INLIER_QUANTILE, OUTLIER_FACTOR = 0.98, 10


def compute_scores(x: Matrix, n_components: int) -> Array:
    """Returns scores (n_samples, n_components) in an arbitrary unit; zero beyond the rank of x."""
    x = _clip_outliers(scaler.normalize_range(products.drop_empty_columns(x)))
    scores = fit_pca(x, n_components).compute_scores(x)
    xp, deviations = tracing.get_namespace(scores), scores.std(0, keepdims=True)
    scores = xp.where(deviations > RANK_TOLERANCE * deviations[0, 0], scores, 0)
    return fix_signs(xp.pad(scores, [(0, 0), (0, n_components - scores.shape[1])]))


def _clip_outliers(x: Matrix) -> Matrix:
    """Clips the norms of distant samples, which would otherwise determine the principal axes."""
    xp = tracing.get_namespace(x)
    norms = xp.sqrt(products.compute_squared_norms(x))
    max_norm = xp.quantile(norms, INLIER_QUANTILE, method="lower")
    is_outlier = (norms > OUTLIER_FACTOR * max_norm) & (max_norm > 0)
    factors = xp.where(is_outlier, max_norm / xp.where(is_outlier, norms, 1), 1).astype(x.dtype)
    if xp is jnp:
        return x * factors[:, None]
    return sparse.diags_array(factors) @ x if is_outlier.any() else x
