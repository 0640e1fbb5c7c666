"""`tl.tsne`, against scanpy's own functions and conventions."""

import inspect
import sys
from unittest import mock

import anndata
import numpy as np
import pytest
import scanpy as sc
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

from tests.support import assert_reproducible, compute_relative_error, make_blobs, sample_normal
from tsne_init import affinities, tl, tsne
from tsne_init._run import pipeline

X, LABELS = make_blobs(300, 60)
PCS = PCA(20, svd_solver="full").fit_transform(X)
requires_scanpy_1_13 = pytest.mark.skipif(
    "use" not in inspect.signature(sc.tl.tsne).parameters, reason="requires scanpy 1.13"
)


@pytest.fixture
def adata():
    layers = {"other": X[::-1].copy()}
    return anndata.AnnData(sparse.csr_matrix(X), obsm={"X_pca": PCS}, layers=layers)


@pytest.fixture
def calls(monkeypatch):
    """Records the arguments (x, p, options) of each run, and skips its descent."""
    recorded, run_tsne = [], pipeline.run_tsne

    def record_call(x, p, options):
        recorded.append((x, p, options))
        return run_tsne(x, p, type(options)(perplexity=options.perplexity, max_iter=0))

    monkeypatch.setattr(pipeline, "run_tsne", record_call)
    return recorded


def store_neighbors(adata, x, **params):
    """Stores a graph as `sc.pp.neighbors` does, which takes seconds to compile with numba."""
    adata.obsp["distances"] = kneighbors_graph(x, 14, mode="distance")
    adata.uns["neighbors"] = {"distances_key": "distances", "params": {"n_neighbors": 15} | params}


def test_accepts_the_parameters_of_scanpy_and_of_tsne():
    ours, scanpys, cores = (inspect.signature(f).parameters for f in (tl.tsne, sc.tl.tsne, tsne))
    assert scanpys.keys() <= ours.keys()
    assert cores.keys() - ours.keys() == {"x", "affinities", "seed", "record_every"}


def test_scanpy_plots_and_stores_the_result(adata, tmp_path):
    sc.pp.pca(adata, 20, svd_solver="arpack")
    options = {"perplexity": [10, 20], "init": "random", "max_iter": 40, "restarts": 2}
    assert tl.tsne(adata, 10, random_state=3, **options) is None
    expected = tsne(adata.obsm["X_pca"][:, :10], seed=3, **options)
    assert_reproducible(adata.obsm["X_tsne"], expected.embedding)
    ax = sc.pl.tsne(adata, show=False)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), adata.obsm["X_tsne"])
    adata.write_h5ad(tmp_path / "cells.h5ad")
    loaded = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert (loaded.uns["tsne"]["n_iter"], loaded.uns["tsne"]["converged"]) == (40, False)
    repeated = tl.tsne(loaded, **loaded.uns["tsne"]["params"], out=True)
    assert_reproducible(repeated, expected.embedding)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_pcs": 7},
        {"n_pcs": 0},
        {"use_rep": "X", "n_pcs": 7},
        {"use_rep": "X_pca", "key_added": "mine"},
        pytest.param({"use": "layers.other", "out": "obsm.mine"}, marks=requires_scanpy_1_13),
        pytest.param({"use": "obsm.X_pca", "n_pcs": 3}, marks=requires_scanpy_1_13),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_reads_and_writes_what_scanpy_does(adata, options, calls, monkeypatch):
    def record_input(_, x):
        calls.append(x)
        return np.zeros((300, 2))

    monkeypatch.setattr("sklearn.manifold.TSNE.fit_transform", record_input)
    expected = adata.copy()
    tl.tsne(adata, **options)
    sc.tl.tsne(expected, **options)
    assert (sparse.csr_array(calls[0][0]) != sparse.csr_array(calls[1])).nnz == 0
    assert (adata.obsm.keys(), adata.uns.keys()) == (expected.obsm.keys(), expected.uns.keys())
    for key, entry in expected.uns.items():
        for name in entry["params"].keys() - {"learning_rate", "early_exaggeration"}:
            assert adata.uns[key]["params"][name] == entry["params"][name]


@requires_scanpy_1_13
def test_follows_accessors_and_settings(adata, calls):
    from anndata.acc import A

    tl.tsne(adata, use=A.layers["other"], out=A.obsm["mine"])
    np.testing.assert_array_equal(calls[0][0], X[::-1])
    # The preset's setter requires optional packages that this test does not use.
    with mock.patch.dict(vars(sc.settings), preset=sc.Preset.ScanpyV2Preview, N_PCS=60, n_jobs=1):
        tl.tsne(adata)
    assert set(adata.obsm) == {"X_pca", "mine", "tsne"}
    assert (calls[1][0].shape, adata.uns["tsne"]["params"]["n_jobs"]) == ((300, 60), 1)
    with pytest.raises(TypeError, match="use must be"):
        tl.tsne(adata, use=A.obsp["distances"])


def test_copy_and_out_leave_the_input_unchanged_without_scanpy(adata, calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "scanpy", None)
    copy = tl.tsne(adata, use="X", out="obsm.mine", copy=True)
    assert (set(copy.obsm), set(copy.uns)) == ({"X_pca", "mine"}, {"mine"})
    assert tl.tsne(adata, out=True).shape == (300, 2)
    assert (set(adata.obsm), set(adata.uns)) == ({"X_pca"}, set())


def test_accepts_every_seed_of_default_rng(adata, calls):
    random = np.random
    for rng in (random.SeedSequence(5), [5], random.PCG64(5), random.default_rng(5), 2**100, 5):
        tl.tsne(adata, rng=rng)
    seeds = [options.seed for *_, options in calls]
    assert len(set(seeds[:4])) == 1
    assert seeds[-1] == adata.uns["tsne"]["params"]["random_state"] == 5


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_matrix])
def test_computed_components_match_scanpy_despite_outliers(to_matrix, calls):
    x = X.copy()
    x[:2, 0], x[2:4, 0] = 2e3, 8e3
    adata = anndata.AnnData(to_matrix(x), var={"highly_variable": np.arange(60) < 55})
    tl.tsne(adata, 5)
    assert "X_pca" not in adata.obsm
    sc.pp.pca(adata, 5, svd_solver="arpack")
    np.testing.assert_allclose(pdist(calls[0][0]), pdist(adata.obsm["X_pca"]), rtol=1e-3, atol=0.01)


def test_reuses_the_graph_and_its_representation(calls):
    cells = sc.datasets.pbmc68k_reduced()
    tl.tsne(cells, neighbors_key="neighbors")
    expected = affinities(cells.obsp["distances"], 3, metric="precomputed")
    assert (calls[0][1].to_scipy() != expected.to_scipy()).nnz == 0
    assert cells.uns["tsne"]["params"]["perplexity"] == 3


@pytest.mark.parametrize(
    ("params", "expected"),
    [({"layer": "other"}, X[::-1]), ({"use_rep": "X_pca", "n_pcs": np.array([4])}, PCS[:, :4])],
)
def test_initialization_sees_the_recorded_representation(adata, calls, params, expected):
    store_neighbors(adata, expected, **params)
    tl.tsne(adata, neighbors_key="neighbors")
    np.testing.assert_array_equal(calls[0][0], expected)


@pytest.mark.parametrize("n_cells", [320, 3000])
def test_cells_that_lose_their_neighbors_in_a_subset_get_new_ones(calls, n_cells):
    x = sample_normal(n_cells, 2)
    adata = anndata.AnnData(x)
    store_neighbors(adata, x)
    removed = adata.obsp["distances"][0].indices
    subset = adata[np.setdiff1d(np.arange(n_cells), removed)[:300]].copy()
    assert subset.obsp["distances"][0].nnz == 0
    tl.tsne(subset, neighbors_key="neighbors")
    assert subset.uns["tsne"]["params"]["perplexity"] == 14 / 3
    rows = (p.to_scipy().toarray()[0] for p in (calls[0][1], affinities(subset.X, 14 / 3)))
    assert compute_relative_error(*rows) < 0.3


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (tsne, "tl.tsne"),
        (lambda adata: tl.tsne(adata.X), "AnnData"),
        (lambda adata: tl.tsne(adata, use_rep="X_scvi"), "X_pca"),
        (lambda adata: tl.tsne(adata, use="X_pca"), "obsm.<key>"),
        (lambda adata: tl.tsne(adata, use="X", use_rep="X"), "not both"),
        (lambda adata: tl.tsne(adata, out="layers.other"), "obsm"),
        (lambda adata: tl.tsne(adata, out=True, copy=True), "copy=True"),
        (lambda adata: tl.tsne(adata, 30), "only 20"),
        (lambda adata: tl.tsne(adata, neighbors_key="neighbors"), "pp.neighbors"),
    ],
)
def test_errors_name_the_argument(adata, run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(adata)
