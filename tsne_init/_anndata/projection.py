"""Brings query cells into the representation of a reference."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tsne_init._anndata import conventions
from tsne_init._anndata.representation import (
    PCA_KEYS,
    Representation,
    fit_projection,
    get_variable_genes,
    read_matrix,
)
from tsne_init._util import inputs
from tsne_init._util.inputs import Matrix

# Of the stored components' variance, which the reference's own projection must reproduce.
MIN_EXPLAINED_VARIANCE = 0.5
# The preprocessing of two matrices is compared on this many cells, if they have enough entries.
PREPROCESSING_SAMPLE_SIZE, MIN_PREPROCESSING_ENTRIES = 200, 500
MAX_CENTERED_MEAN = 0.2  # in standard deviations
MAX_LISTED_GENES = 5


class SharedRepresentation(NamedTuple):
    """Reference and query cells with the same features."""

    reference: Matrix
    query: Matrix
    query_obsm: dict[str, np.ndarray]  # the projected principal components, under their key


def project_query(
    adata: Any, adata_ref: Any, representation: Representation, *, trust_query: bool
) -> SharedRepresentation:
    """Without `trust_query`, the query's own principal components are never used."""
    attribute, key, n_pcs = representation
    if attribute in ("X", "layers"):
        return SharedRepresentation(*_read_shared_genes(adata, adata_ref, representation, None), {})
    if attribute == "pca":
        assert n_pcs is not None
        return SharedRepresentation(*_project_on_new_axes(adata, adata_ref, n_pcs), {})
    reference = read_matrix(adata_ref, representation, "adata_ref")
    assert key is not None
    is_pca = key in PCA_KEYS or key in adata_ref.varm
    if is_pca and not (trust_query and key in adata.obsm):
        reference, query = _project_on_stored_axes(adata, adata_ref, key)
        return SharedRepresentation(reference[:, :n_pcs], query[:, :n_pcs], {key: query})
    if key not in adata.obsm:
        raise ValueError(
            f"the reference is represented by obsm[{key!r}], which adata lacks. Compute it for "
            "adata with the same model, or pass use="
        )
    query = read_matrix(adata, representation)
    if query.shape[1] != reference.shape[1]:
        raise ValueError(
            f"adata.obsm[{key!r}] must have the reference's {reference.shape[1]} columns, got "
            f"{query.shape[1]}"
        )
    return SharedRepresentation(reference, query, {})


def _project_on_new_axes(adata: Any, adata_ref: Any, n_pcs: int) -> tuple[np.ndarray, np.ndarray]:
    genes = get_variable_genes(adata_ref)
    reference, query = _read_shared_genes(adata, adata_ref, Representation("X"), genes)
    project = fit_projection(reference, n_pcs)
    return project(reference), project(query)


def _project_on_stored_axes(adata: Any, adata_ref: Any, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Projects both data sets by one affine map, which reproduces `adata_ref.obsm[key]`."""
    stored = inputs.to_dense(read_matrix(adata_ref, Representation("obsm", key), "adata_ref"))
    uns_key, varm_key = ("pca", "PCs") if key == "X_pca" else (key, key)
    has_loadings = varm_key in adata_ref.varm
    if has_loadings:
        loadings = np.nan_to_num(np.asarray(adata_ref.varm[varm_key])[:, : stored.shape[1]])
        genes = np.flatnonzero(loadings.any(1))
        layer = conventions.read_params(adata_ref, uns_key).get("layer")
        source = Representation("X") if layer is None else Representation("layers", layer)
        matrices = _read_shared_genes(adata, adata_ref, source, genes)
        reference, query = (x @ loadings[genes].astype(x.dtype) for x in matrices)
    else:
        reference, query = _project_on_new_axes(adata, adata_ref, stored.shape[1])
    # The stored mean is not the reference's if that was subset after the PCA.
    mean, stored_mean = reference.mean(0, dtype=float), stored.mean(0, dtype=float)
    reference, query, stored = reference - mean, query - mean, stored - stored_mean
    basis_change = np.linalg.lstsq(reference, stored)[0]
    explained = np.square(reference @ basis_change).sum() / np.square(stored).sum()
    if explained < MIN_EXPLAINED_VARIANCE:
        raise ValueError(
            f"adata_ref.obsm[{key!r}] must be principal components of the reference's expression "
            f"matrix, but those explain only {explained:.0%} of its variance. Run scanpy.pp.pca on "
            "adata_ref again, or pass use="
        )
    if not has_loadings or reference.shape != stored.shape:
        reference, query = reference @ basis_change, query @ basis_change
    return reference + stored_mean, query + stored_mean


def _read_shared_genes(
    adata: Any, adata_ref: Any, source: Representation, genes: np.ndarray | None
) -> tuple[Matrix, Matrix]:
    """Returns the reference's and the query's expression of the reference's `genes`."""
    query_genes = _match_genes(adata.var_names, adata_ref.var_names, genes)
    reference = read_matrix(adata_ref, source, "adata_ref", genes)
    query = read_matrix(adata, source, "adata", query_genes)
    expected, actual = _infer_preprocessing(reference), _infer_preprocessing(query)
    if expected and actual and expected != actual:
        raise ValueError(
            f"adata must be preprocessed like adata_ref, which holds {expected}, got {actual}"
        )
    return reference, sparse.csr_array(query) if sparse.issparse(reference) else inputs.to_dense(
        query
    )


def _match_genes(names: Any, reference_names: Any, genes: np.ndarray | None) -> np.ndarray | None:
    """Returns the indices in `names` of the reference's `genes`. Both are pandas indexes."""
    if names.equals(reference_names):
        return genes
    required = reference_names if genes is None else reference_names[genes]
    keys = required
    if not required.isin(names).all():  # as in scanpy, the case may differ
        names, keys = names.str.upper(), required.str.upper()
    if len(missing := required[~keys.isin(names)]):
        raise ValueError(
            f"adata.var_names lacks {len(missing)} of the {len(required)} genes that the reference "
            f"uses, such as {list(missing[:MAX_LISTED_GENES])}. Restrict adata_ref to the shared "
            "genes, and compute its PCA and embedding again"
        )
    if len(ambiguous := required[keys.duplicated() | keys.isin(names[names.duplicated()])]):
        raise ValueError(
            f"genes are matched by name, but {list(ambiguous.unique()[:MAX_LISTED_GENES])} occur "
            "more than once: call var_names_make_unique() on both objects"
        )
    return names.get_indexer_for(keys)


def _infer_preprocessing(x: Matrix) -> str | None:
    """Classifies an expression matrix by its values; None if they are inconclusive."""
    values = inputs.to_dense(x[:: -(-x.shape[0] // PREPROCESSING_SAMPLE_SIZE)])
    if values.size < MIN_PREPROCESSING_ENTRIES or not values.any():
        return None
    if values.min() < 0:
        is_centered = abs(values.mean()) < MAX_CENTERED_MEAN * values.std()
        return "scaled values around zero" if is_centered else None
    if not (values % 1).any():
        return "integer counts"
    return None if values.all() else "normalized, non-negative values"
