"""The multilevel initialization: the groups' initial positions and their global affinities."""

import numpy as np

from tsne_init._affinity import joint
from tsne_init._affinity.affinities import Affinities
from tsne_init._forces.kernel import Kernel
from tsne_init._multilevel.embedding import embed_hierarchy
from tsne_init._multilevel.hierarchy import Hierarchy
from tsne_init._search import products
from tsne_init._search.space import MetricSpace
from tsne_init._util import inputs
from tsne_init._util.inputs import Data
from tsne_init.init import _pca, _spectral

GLOBAL_PERPLEXITY = 0.4  # relative to the number of groups
MAX_GROUPS_WITH_GLOBAL_AFFINITIES = 3000
JITTER = 1e-3  # relative; separates groups that start at the same position


def compute_multilevel_embedding(
    seed: np.ndarray, p: Affinities, x: Data | None, n_components: int, kernel: Kernel
) -> np.ndarray:
    hierarchy, rng, global_affinities = Hierarchy(p), np.random.default_rng(seed), None
    sizes = hierarchy.sizes
    if x is None:
        y0 = _spectral.compute_spectral_embedding(hierarchy.graph, n_components, normalized=False)
    else:
        centroids = hierarchy.compute_group_means(products.drop_empty_columns(inputs.as_matrix(x)))
        y0 = _pca.compute_scores(centroids, n_components)
        if 1 < len(sizes) <= MAX_GROUPS_WITH_GLOBAL_AFFINITIES:
            space = MetricSpace.from_data(centroids, "euclidean", None)
            global_affinities = joint.compute_dense_joint(space, [GLOBAL_PERPLEXITY * len(sizes)])
            global_affinities *= np.outer(sizes, sizes)
    y0 += JITTER * (y0.std() or 1) * rng.normal(size=y0.shape)
    return embed_hierarchy(hierarchy, y0, kernel, rng, global_affinities)
