"""Selects the matrix that represents the cells, as `scanpy.tl.tsne` does."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tsne_init._anndata import conventions
from tsne_init._decomposition import fit_pca
from tsne_init._search.scaler import Scaler
from tsne_init._util import inputs
from tsne_init._util.inputs import Matrix

PCA_KEYS = ("X_pca", "pca")  # of scanpy 1 and scanpy 2


class Representation(NamedTuple):
    """The location of a matrix (n_obs, n_features) in an AnnData.

    Attributes:
      attribute: "X", "layers", "obsm", or "pca" for principal components of X that are not stored.
      key: The key in `layers` or `obsm`.
      n_pcs: The number of leading columns of an `obsm` entry, or of components; None for all.
    """

    attribute: str
    key: str | None = None
    n_pcs: int | None = None

    def to_params(self) -> dict[str, Any]:
        """Returns the entries that scanpy records for it in `uns`."""
        if self.attribute == "layers":
            return {"layer": self.key}
        return {"use_rep": "X" if self.attribute == "X" else self.key, "n_pcs": self.n_pcs}


def choose_representation(
    adata: Any,
    use: conventions.Accessor | None,
    use_rep: str | None,
    n_pcs: int | None,
    recorded: Mapping[str, Any],
) -> Representation:
    """Resolves the arguments; without `use` and `use_rep`, the `recorded` parameters apply."""
    if use is not None and use_rep is not None:
        raise TypeError(f"pass use or use_rep, not both, got {use!r} and {use_rep!r}")
    if n_pcs is not None:
        inputs.check_integer("n_pcs", n_pcs, 0)
    if use is None and use_rep is None and n_pcs != 0:
        if "layer" in recorded:
            use = f"layers.{recorded['layer']}"
        use_rep, n_pcs = recorded.get("use_rep"), n_pcs or recorded.get("n_pcs")
    if use is not None:
        attribute, key = conventions.parse_accessor(use, "use")
        return Representation(attribute, key, (n_pcs or None) if attribute == "obsm" else None)
    if use_rep is not None and use_rep != "X":
        return Representation("obsm", use_rep, n_pcs or None)
    default_n_pcs = conventions.get_settings().n_pcs
    if use_rep == "X" or n_pcs == 0 or adata.n_vars <= default_n_pcs:
        return Representation("X")
    if key := next((key for key in PCA_KEYS if key in adata.obsm), None):
        return Representation("obsm", key, n_pcs)
    return Representation("pca", None, n_pcs or default_n_pcs)


def read_matrix(
    adata: Any, representation: Representation, name: str = "adata", genes: np.ndarray | None = None
) -> Matrix:
    """Returns the validated matrix. `genes` are the column indices to read from X or a layer."""
    attribute, key, n_pcs = representation
    if attribute == "pca":
        x = read_matrix(adata, Representation("X"), name, get_variable_genes(adata))
        assert n_pcs is not None
        return fit_projection(x, n_pcs)(x)
    if attribute == "X":
        if adata.X is None or adata.isbacked:
            raise ValueError(f"{name}.X is not in memory: pass use=, or call {name}.to_memory()")
        x, name = adata.X, f"{name}.X"
    elif key in (container := getattr(adata, attribute)):
        x, name = container[key], f"{name}.{attribute}[{key!r}]"
    else:
        raise ValueError(
            f"{name}.{attribute} must have the key {key!r}, got keys {list(container)}"
        )
    x = inputs.as_matrix(x if genes is None else x[:, genes], name, min_rows=1)
    if (n_pcs or 0) > x.shape[1]:
        raise ValueError(f"n_pcs={n_pcs} is too large: {name} has only {x.shape[1]} columns")
    return x if n_pcs is None else x[:, :n_pcs]


def get_variable_genes(adata: Any) -> np.ndarray | None:
    """Returns the indices of the genes that `scanpy.pp.pca` uses by default; None for all."""
    return np.flatnonzero(adata.var["highly_variable"]) if "highly_variable" in adata.var else None


def fit_projection(x: Matrix, n_components: int) -> Callable[[Matrix], np.ndarray]:
    """Returns a function that projects samples on the principal axes of `x`, in its units."""
    scaler = Scaler.fit(x)
    pca = fit_pca(scaler.transform(x), n_components)
    return lambda samples: scaler.unit * pca.compute_scores(scaler.transform(samples))
