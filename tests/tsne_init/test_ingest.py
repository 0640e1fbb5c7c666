"""`tl.ingest`: gene matching, projection, label transfer and novelty."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.decomposition import PCA

from tests.support import compute_relative_error, make_blobs
from tsne_init import tl

X, LABELS = make_blobs(400, 60)
TYPES = pd.Categorical.from_codes(LABELS, list("EDCBA"))
IS_QUERY = (np.arange(400) >= 320) | (LABELS == 0)  # the reference lacks type E
IS_NOVEL = LABELS[IS_QUERY] == 0


def make_cells(x=X):
    genes = pd.DataFrame({"highly_variable": np.arange(60) >= 5}, [f"Gene{i}" for i in range(60)])
    cells = anndata.AnnData(x, var=genes)
    cells.obs["type"] = TYPES
    return cells


def split_cells(cells):
    """Returns the query without annotations, and the reference with a synthetic embedding."""
    query = anndata.AnnData(cells.X[IS_QUERY], var=cells.var[[]])
    reference = cells[~IS_QUERY].copy()
    reference.obs["type"] = TYPES[~IS_QUERY]
    reference.obsm["X_tsne"] = (X[:, :2] + 100 * LABELS[:, None])[~IS_QUERY]
    return query, reference


def assert_transferred(query):
    pd.testing.assert_extension_array_equal(
        query.obs["type"].array[~IS_NOVEL], TYPES[IS_QUERY][~IS_NOVEL]
    )
    assert query.obs["novelty"][IS_NOVEL].min() > 0.99


def test_known_types_join_their_clusters_and_a_new_type_stays_apart():
    query, reference = split_cells(make_cells())
    sc.pp.pca(reference, 10, svd_solver="arpack")
    tl.tsne(reference)
    y_reference = reference.obsm["X_tsne"].copy()
    assert tl.ingest(query, reference, obs="type") is None
    assert_transferred(query)
    np.testing.assert_array_equal(reference.obsm["X_tsne"], y_reference)
    y, labels = (
        np.vstack([y_reference, query.obsm["X_tsne"]]),
        np.r_[LABELS[~IS_QUERY], LABELS[IS_QUERY]],
    )
    assert (labels[KDTree(y).query(y, 6)[1]] == labels[:, None]).mean() > 0.99


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("key", ["X_pca", "mine"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_projection_reproduces_scanpys_scores_after_subsetting(to_matrix, key):
    cells = make_cells(to_matrix(X))
    sc.pp.pca(cells, 10, svd_solver="arpack", key_added=None if key == "X_pca" else key)
    query, reference = split_cells(cells)
    reference.uns["tsne"] = {"params": {"use_rep": key, "n_pcs": 6}}
    query = query[:, :2:-1].copy()  # reordered, and without three unused genes
    query.var_names = query.var_names.str.upper()
    query.obsm[key] = np.zeros((query.n_obs, 10))
    tl.ingest(query, reference, obs=["type"], extend=False)
    assert compute_relative_error(query.obsm[key], cells.obsm[key][IS_QUERY]) < 1e-4
    assert_transferred(query)


@pytest.mark.parametrize("source", ["computed", "no loadings", "X", "layers.raw", "obsm.latent"])
def test_every_representation_transfers_labels(source):
    query, reference = split_cells(make_cells())
    for cells in (query, reference):
        cells.layers["raw"], cells.obsm["latent"] = sparse.csr_matrix(cells.X), cells.X[:, :20]
    if source == "no loadings":
        reference.obsm["X_pca"] = PCA(4, svd_solver="full").fit_transform(reference.X)
    use = source if source not in ("computed", "no loadings") else None
    copy = tl.ingest(query, reference, obs="type", use=use, extend=False, inplace=False)
    assert_transferred(copy)
    assert "X_tsne" in copy.obsm.keys() - query.obsm.keys()


def test_unlabeled_reference_cells_do_not_vote():
    query, reference = split_cells(make_cells())
    labels = LABELS[~IS_QUERY]
    reference.obs["partial"] = np.where(
        (labels == 1) | (np.arange(len(labels)) % 3 == 0), None, labels
    )
    tl.ingest(query, reference, obs="partial", extend=False)
    actual, expected = query.obs["partial"][~IS_NOVEL], LABELS[IS_QUERY][~IS_NOVEL]
    np.testing.assert_array_equal(actual.astype(float), np.where(expected == 1, np.nan, expected))


def test_mismatches_are_named():
    query, reference = split_cells(make_cells())
    counts = anndata.AnnData(abs(query.X).round(), var=query.var)
    with pytest.warns(UserWarning, match="not unique"):
        duplicated = query[:, [*range(60), 7]].copy()
    reference.obsm["latent"] = reference.X[:, :5]
    for cells, options, message in (
        (query[:, :58], {}, "lacks 2 of the 55 genes.*Gene58"),
        (duplicated, {}, "Gene7.*more than once"),
        (counts, {}, "scaled values.*integer counts"),
        (query, {"obs": "cell_type"}, "'type'.*'cell_type'"),
        (query, {"key": "X_umap"}, "X_umap"),
        (query, {"use": "obsm.latent"}, "'latent'.*adata lacks"),
    ):
        with pytest.raises(ValueError, match=message):
            tl.ingest(cells, reference, **options)
    reference.obsm["X_pca"] = np.random.default_rng(7).normal(size=(reference.n_obs, 5))
    with pytest.raises(ValueError, match="must be principal components"):
        tl.ingest(query, reference)
    query.obsm["X_pca"] = reference.obsm["X_pca"][: query.n_obs]
    tl.ingest(query, reference, use="obsm.X_pca", extend=False)
    np.testing.assert_array_equal(query.obsm["X_tsne"], reference.obsm["X_tsne"][: query.n_obs])
