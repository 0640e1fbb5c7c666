"""A jitted t-SNE engine with pluggable initialization."""

from typing import TYPE_CHECKING

from tsne_init import init, metrics, tl
from tsne_init._affinity.affinities import Affinities
from tsne_init._api.affinities import affinities
from tsne_init._api.compare_inits import compare_inits
from tsne_init._api.descend import descend
from tsne_init._api.embed_sequence import embed_sequence
from tsne_init._api.pure import kl_divergence, minimize_kl
from tsne_init._api.tsne import tsne
from tsne_init._descent.optimizer import delta_bar_delta
from tsne_init._descent.plan import Plan
from tsne_init._descent.result import TSNEResult
from tsne_init._descent.settings import Settings as _Settings
from tsne_init._io import legacy_modules as _legacy_modules
from tsne_init._mapping.placer import Placement, Placer
from tsne_init._plot.animation import animate
from tsne_init._plot.comparison import Comparison
from tsne_init._plot.scatter import plot

if TYPE_CHECKING:
    from tsne_init._api.estimator import TSNE as TSNE

# TSNE is left out, so that `import *` works without scikit-learn.
__all__ = [
    "Affinities",
    "Comparison",
    "Placement",
    "Placer",
    "Plan",
    "TSNEResult",
    "affinities",
    "animate",
    "compare_inits",
    "delta_bar_delta",
    "descend",
    "embed_sequence",
    "init",
    "kl_divergence",
    "metrics",
    "minimize_kl",
    "plot",
    "tl",
    "tsne",
]

Placer.__module__ = __name__  # pickles name it so
_legacy_modules.register_legacy_modules(_Settings)


def __getattr__(name: str) -> type:
    if name == "TSNE":
        from tsne_init._api.estimator import TSNE

        return TSNE
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
