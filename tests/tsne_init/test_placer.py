"""Mapping new samples into a reference embedding."""

import pickle
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.stats import entropy, kstest
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from tests.support import make_blobs, sample_normal
from tsne_init import Affinities, Placer, TSNEResult, affinities, descend, tsne
from tsne_init._mapping import extension
from tsne_init._search.index import NeighborIndex

X, LABELS = make_blobs(400)
Y = X[:300, :2]
WIDE_SPARSE = sparse.hstack([sparse.csr_array(X), sparse.csr_array((400, 50_000))], format="csr")
FRAME = pd.DataFrame(X).add_prefix("x")


@pytest.fixture(autouse=True)
def use_inverted_file_above_3000_samples(monkeypatch):
    def choose_search(space, *_, **__):
        return "cells" if space.points.shape[0] > 3000 else "exact"

    monkeypatch.setattr("tsne_init._descent.plan.choose_search", choose_search)


@pytest.mark.parametrize("n", [300, 4000])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_new_samples_are_placed_independently_in_their_class(n, metric):
    x, labels = make_blobs(n + 40)
    embedding = PCA(2).fit_transform(x[:n]) + 100 * labels[:n, None]
    placer = Placer(x[:n], embedding, metric=metric)
    batched = placer.transform(x)
    np.testing.assert_array_equal(batched[:n], embedding)
    one_by_one = np.concatenate([placer.transform([sample]) for sample in x[n:]])
    np.testing.assert_allclose(one_by_one, batched[n:], atol=1e-4)
    np.testing.assert_array_equal(labels[KDTree(embedding).query(batched[n:])[1]], labels[n:])


def test_sparse_and_precomputed_input_match_dense_input():
    expected = Placer(X[:300], Y).transform(X)
    from_sparse = Placer(WIDE_SPARSE[:300], Y).transform(WIDE_SPARSE)
    np.testing.assert_allclose(from_sparse, expected, atol=0.01)
    from_distances = Placer(None, Y, metric="precomputed").transform(cdist(X, X[:300]))
    np.testing.assert_allclose(from_distances, expected, atol=0.01)
    with pytest.raises(ValueError, match="10 features, got 3"):
        Placer(X[:300], Y).transform(X[:, :3])


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_table_columns_are_matched_by_name(make_table):
    columns = {name: column.to_numpy() for name, column in FRAME.items()}
    placer, expected = Placer(make_table(columns)[:300], Y), Placer(X[:300], Y).transform(X)
    for table in (X, FRAME, make_table(dict(reversed(columns.items())))):
        np.testing.assert_array_equal(placer.transform(table), expected)
    with pytest.raises(ValueError, match="other.*x3"):
        placer.transform(FRAME.rename(columns={"x3": "other"}))


def test_duplicate_column_names_require_the_same_order():
    frame = FRAME.rename(columns={"x1": "x0"})
    placer = Placer(frame[:300], Y)
    np.testing.assert_array_equal(placer.transform(frame), placer.transform(X))
    with pytest.raises(ValueError, match="duplicate column names"):
        placer.transform(frame.iloc[:, ::-1])


def test_metric_comes_from_a_loaded_result(tmp_path):
    options = {"metric": "cosine", "perplexity": np.float32(30), "seed": 4}
    tsne(X[:300], init=Y, max_iter=0, **options).save(tmp_path / "run")
    result = TSNEResult.load(tmp_path / "run")
    assert result.source == options | {"metric_params": None}
    np.testing.assert_array_equal(Placer(X[:300], result).transform(8 * X[:300]), result.embedding)
    staged = descend(affinities(X[:300], metric="cosine"), result.embedding, max_iter=0)
    np.testing.assert_array_equal(Placer(X[:300], staged).transform(8 * X[:300]), staged.embedding)
    without_metric = tsne(Affinities.from_matrix(result.affinities.to_scipy()), max_iter=0)
    with pytest.raises(ValueError, match="pass metric="):
        Placer(X[:300], without_metric)


def test_rounded_samples_get_their_fitted_positions_and_huge_samples_are_finite(monkeypatch):
    # With 100 candidates, a query probes little more than its own cell.
    monkeypatch.setattr(NeighborIndex, "_calibrate_candidate_count", lambda *_: (100, 0.1))
    x, y = sample_normal(4000, 30, dtype=float), sample_normal(4000, 2, seed=1)
    placer = Placer(x, y)
    np.testing.assert_array_equal(placer.transform(x * (1 + 1e-6)), y)
    assert np.isfinite(placer.transform(1e35 * x[:5])).all()


@pytest.mark.parametrize("n", [400, 5000])
def test_place_returns_the_neighbors_and_flags_a_new_class(n):
    x, labels = make_blobs(n + 500)
    reference, queries, is_novel = x[:n][labels[:n] > 0], x[n:], labels[n:] == 0
    placement = Placer(reference, reference[:, :2], perplexity=4).place(queries)
    distances = np.linalg.norm(reference[placement.neighbors] - queries[:, None], axis=-1)
    assert (np.diff(distances) > -1e-4).all()
    is_true_neighbor = distances <= KDTree(reference).query(queries, [12])[0] + 1e-4
    assert is_true_neighbor[~is_novel].mean() > 0.97
    np.testing.assert_allclose(np.exp(entropy(placement.weights, axis=1)), 4, rtol=1e-3)
    assert placement.novelty[is_novel].min() > 0.99
    assert kstest(placement.novelty[~is_novel], "uniform").statistic < 0.12


def test_novelty_from_precomputed_distances_matches_novelty_from_features():
    distances = cdist(X, X[:300])
    actual = Placer(distances[:300], Y, metric="precomputed").place(distances[300:]).novelty
    np.testing.assert_allclose(actual, Placer(X[:300], Y).place(X[300:]).novelty, atol=0.06)


@pytest.mark.parametrize(("reference_k", "query_k"), [(15, 15), (6, 40), (40, 4)])
def test_novelty_is_calibrated_for_graphs_of_any_width(reference_k, query_k):
    x = sample_normal(1000, 5)
    index = NearestNeighbors().fit(x[:500])
    graph = index.kneighbors_graph(x[:500], reference_k, "distance")
    placer = Placer(graph, x[:500, :2], metric="precomputed")
    inliers, outliers = (
        placer.place(index.kneighbors_graph(x[500:] + shift, query_k, "distance")).novelty
        for shift in (0, 100)
    )
    assert kstest(inliers, "uniform").statistic < 0.1
    assert outliers.min() == 1


SAVED_INPUTS = {
    "named columns": (FRAME, "cosine"),
    "sparse": (WIDE_SPARSE, "l2"),
    "estimated parameters": (X, "mahalanobis"),
    "constant column": (np.column_stack([X, np.ones(400)]), "seuclidean"),
    "distances": (cdist(X, X[:300]), "precomputed"),
}


@pytest.mark.parametrize(("x", "metric"), SAVED_INPUTS.values(), ids=SAVED_INPUTS)
def test_saved_and_pickled_placers_give_the_same_placement(x, metric, tmp_path):
    placer = Placer(x[:300], Y, metric=metric, perplexity=3, alpha=0.5)
    placer.save(tmp_path / "placer")
    queries = x.iloc[:, ::-1] if x is FRAME else x
    for loaded in (Placer.load(tmp_path / "placer"), pickle.loads(pickle.dumps(placer))):
        np.testing.assert_equal(loaded.place(queries), placer.place(x))
    with pytest.raises(ValueError, match="not a saved t-SNE result"):
        TSNEResult.load(tmp_path / "placer")


def test_callable_metric_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match="pickle this Placer"):
        Placer(X[:300], Y, metric=lambda a, b: abs(a - b).max()).save(tmp_path / "placer")


def test_extend_fixes_the_reference_and_separates_a_new_class(tmp_path):
    order = np.argsort((LABELS == 0) | (np.arange(400) >= 375), kind="stable")
    x, labels = X[order], LABELS[order]  # the first 300 samples lack class 0
    reference = tsne(x[:300], perplexity=20)
    Placer(x[:300], reference).save(tmp_path / "placer")
    result = Placer.load(tmp_path / "placer").extend(x[300:])
    y = result.embedding
    np.testing.assert_array_equal(y[:300], reference.embedding)
    assert abs(result.affinities.to_scipy() - affinities(x, 20).to_scipy()).sum() < 1e-3
    assert (labels[KDTree(y).query(y, 11)[1]] == labels[:, None]).mean() > 0.99
    np.testing.assert_array_equal(Placer(x, result).transform(x), y)


@pytest.mark.parametrize(("x", "metric"), SAVED_INPUTS.values(), ids=SAVED_INPUTS)
@pytest.mark.parametrize("kernel", [{"dof": 0.5, "alpha": None}, {"dof": 1, "alpha": 0.7}], ids=str)
def test_extend_uses_the_metric_and_kernel_of_the_reference(x, metric, kernel, monkeypatch):
    monkeypatch.setattr(extension, "Descent", descent := mock.Mock())
    placer, is_precomputed = Placer(x[:300], Y, metric=metric, **kernel), metric == "precomputed"
    placer.extend(cdist(X, X) if is_precomputed else x[300:])
    (p, options, _), (y0, fixed) = descent.call_args.args, descent().start.call_args.args
    assert {"dof": options.dof, "alpha": options.alpha} == kernel
    np.testing.assert_array_equal(y0, np.vstack([Y, placer.transform(x[300:])]))
    assert fixed.sum() == 300
    expected = affinities(
        cdist(X, X) if is_precomputed else x, metric=metric, metric_params=options.metric_params
    )
    assert abs(p.to_scipy() - expected.to_scipy()).sum() < 1e-3
    with pytest.raises(ValueError, match="square|features|columns"):
        placer.extend(X[:5, :3])
