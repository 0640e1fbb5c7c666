"""Hard inputs through `tsne` and `TSNE`, on the code paths for small and for large data."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial import KDTree

from tests.support import assert_reproducible, make_blobs, sample_normal
from tsne_init import TSNE, tsne
from tsne_init._descent import plan
from tsne_init._descent.engine import Engine
from tsne_init._search import index
from tsne_init.metrics import neighbor_preservation

N_SAMPLES = 400
X, LABELS = make_blobs(N_SAMPLES)
INITIALIZATIONS = ["random", "pca", "spca", "laplacian", "normlaplacian", "multilevel"]
INTERFACES = {
    "function": lambda x, **options: tsne(x, **options).embedding,
    "estimator": lambda x, **options: np.asarray(TSNE(random_state=0, **options).fit_transform(x)),
}


@pytest.fixture(params=INTERFACES)
def run_tsne(request):
    return INTERFACES[request.param]


@pytest.fixture(params=[("function", "auto"), ("estimator", "fft")], ids=["small", "large"])
def embed_samples(request, monkeypatch):
    """Lowers the size thresholds, so that small data takes the code path for large data."""
    interface, method = request.param
    if method == "fft":
        monkeypatch.setattr(index, "MIN_CANDIDATE_FACTOR", 1)
        monkeypatch.setattr(plan, "MIN_SAMPLES_PER_NEIGHBOR", 1)
        monkeypatch.setattr(plan, "MAX_EXACT_SEARCH_COST", 1)
        monkeypatch.setattr(plan, "COARSENING_THRESHOLD", 1)
        monkeypatch.setattr("tsne_init.init.MULTILEVEL_THRESHOLD", 1)
    return functools.partial(INTERFACES[interface], method=method, perplexity=12, max_iter=250)


def compute_knn_accuracy(y, labels):
    return (labels[KDTree(y).query(y, 6)[1]] == labels[:, None]).mean()


def test_duplicate_samples_are_embedded_together(embed_samples):
    x = X.copy()
    x[:100], x[100:110] = X[0], X[110:120]
    y = embed_samples(x)
    assert compute_knn_accuracy(y, np.arange(N_SAMPLES) < 100) > 0.98
    assert np.linalg.norm(y[100:110] - y[110:120], axis=1).max() < 0.05 * y.std()


@pytest.mark.parametrize("init", INITIALIZATIONS)
def test_degenerate_data_is_finite_and_reproducible(embed_samples, init):
    constant_columns = np.column_stack([X, np.full((N_SAMPLES, 200), 7.0)])
    for x in (
        np.ones((N_SAMPLES, 3)),
        constant_columns,
        X[:, :1],
        np.outer(X[:, 0], np.arange(200)),
    ):
        y = embed_samples(x, init=init, max_iter=100)
        assert np.isfinite(y).all()
        if x.std():  # a random embedding of 400 samples preserves 2.5% of 10 neighbors
            assert neighbor_preservation(x, y, 10) > 0.25
    assert_reproducible(embed_samples(x, init=init, max_iter=100), y)


def test_quality_is_invariant_to_scale_and_offset(embed_samples):
    expected = neighbor_preservation(X, embed_samples(X), 10)
    for x in (1e-20 * X, (1e20 * X).astype("f4"), 1e200 * X, X + 1e6):
        assert neighbor_preservation(X, embed_samples(x), 10) > expected - 0.02


def test_containers_and_dtypes_give_identical_embeddings(embed_samples):
    x = np.round(3 * X - 3 * X.min())
    expected, read_only = embed_samples(x, max_iter=20), x.copy()
    read_only.flags.writeable = False
    mixed = pd.DataFrame(x).astype({0: "Int64", 1: "float32"})
    for container in (
        x.astype("u1"),
        x.astype("f2"),
        x.tolist(),
        mixed,
        jnp.asarray(x),
        np.asfortranarray(x),
        read_only,
    ):
        assert_reproducible(embed_samples(container, max_iter=20), expected)
    np.testing.assert_array_equal(x, read_only)
    assert_reproducible(
        embed_samples(x > 50, max_iter=20), embed_samples(1.0 * (x > 50), max_iter=20)
    )


def test_100_000_sparse_columns_stay_sparse(embed_samples, monkeypatch):
    columns = 100 * LABELS[:, None] + np.random.default_rng(0).integers(100, size=(N_SAMPLES, 30))
    x = sparse.csr_matrix(
        (np.ones(30 * N_SAMPLES), 200 * columns.ravel(), 30 * np.arange(N_SAMPLES + 1)),
        (N_SAMPLES, 100_000),
    )
    toarray = sparse.csr_array.toarray
    monkeypatch.setattr(
        sparse.csr_array,
        "toarray",
        lambda m: toarray(m) if m.ndim == 1 or m.shape[1] <= N_SAMPLES else 1 / 0,
    )
    assert compute_knn_accuracy(embed_samples(x, init="pca"), LABELS) > 0.99


@pytest.mark.parametrize("init", ["pca", "laplacian"])
def test_tight_clusters_of_very_different_size(embed_samples, init):
    labels = np.repeat([0, 1, 2], [20, 80, 300])
    x = 100 * np.eye(3, 5)[labels] + np.array([1e-4, 1e-2, 1])[labels, None] * sample_normal(
        N_SAMPLES, 5
    )
    y = embed_samples(x, init=init)
    assert compute_knn_accuracy(y, labels) == 1
    assert len(np.unique(y, axis=0)) == N_SAMPLES


@pytest.mark.parametrize("distance", [1e3, 1e12])
def test_outliers_do_not_degrade_the_inliers(embed_samples, distance):
    x = X.copy()
    x[:4] = distance * sample_normal(4, 10)
    scores = [
        neighbor_preservation(X[4:], embed_samples(z, early_exaggeration=30)[4:], 10)
        for z in (X, x)
    ]
    assert scores[1] > scores[0] - 0.02


@pytest.mark.parametrize("n", [2, 3, 10])
def test_very_few_samples(run_tsne, n):
    y = run_tsne(X[:n], perplexity=n - 0.5)
    assert np.isfinite(y).all()


def test_50_dimensions_work_for_small_data(run_tsne):
    assert (
        compute_knn_accuracy(run_tsne(X[:100], n_components=50, perplexity=10), LABELS[:100]) == 1
    )


def replace_entries(value):
    x = X.copy()
    x[7, 3] = x[9, 1] = value
    return x


MILLION = np.broadcast_to(np.float32(1), (1_000_000, 1))
INVALID_INPUTS = {
    "nan": (replace_entries(np.nan), {}, "row 7, column 3"),
    "sparse infinity": (sparse.csc_matrix(replace_entries(np.inf)), {}, "row 7, column 3"),
    "no-data value": (replace_entries(9.97e36), {}, "row 7, column 3"),
    "sparse no-data value": (
        sparse.hstack(
            [sparse.csr_array(replace_entries(-3.4e38)), sparse.csr_array((N_SAMPLES, 20_000))]
        ),
        {},
        "row 7, column 3",
    ),
    "masked": (np.ma.masked_equal(replace_entries(99), 99), {}, "row 7, column 3"),
    "text column": (pd.DataFrame(X).assign(name="a"), {}, "column 'name'"),
    "text": (np.full((50, 2), "1"), {}, "text|strings"),
    "1-D": (X[0], {}, "2-?D"),
    "3-D": (X[None], {}, "2-D|dim 3"),
    "no rows": (X[:0], {}, "at least 2|0 sample"),
    "one row": (X[:1], {}, "at least 2|1 sample"),
    "high perplexity": (X, {"perplexity": N_SAMPLES}, "above 0 and less than .* 400"),
    "zero perplexity": (X, {"perplexity": 0}, "above 0 and less than .* 400"),
    "init shape": (X, {"init": X[:, :3]}, r"\(400, 2\)"),
    "init function shape": (X, {"init": lambda *_: X[0]}, r"\(400, 2\)"),
    "init with nan": (X, {"init": replace_entries(np.nan)[:, :2]}, "row 9, column 1"),
    "init name": (X, {"init": "umap"}, "'spca'"),
    "metric": (X, {"metric": "nearness"}, "euclidean"),
    "method": (X, {"method": "fast"}, "'exact'"),
    "not square": (abs(X), {"metric": "precomputed"}, "square"),
    "negative": (-np.ones((50, 50)), {"metric": "precomputed"}, "egative"),
    "pca of distances": (np.ones((50, 50)), {"metric": "precomputed", "init": "pca"}, "features"),
    "similarities": ((np.eye(50) + 1) / 2, {"metric": "precomputed"}, "similarities"),
    "too few neighbors": (sparse.eye_array(50, k=1), {"metric": "precomputed"}, "row 49"),
    "zero row": (X * (np.arange(N_SAMPLES) != 5)[:, None], {"metric": "cosine"}, "row 5 is zero"),
    "exact million": (MILLION, {"method": "exact"}, "16,000 GB"),
    "wide million": (MILLION, {"n_components": 50}, "n_components|3 dimensions"),
    "learning_rate and optimizer": (
        X,
        {"learning_rate": 10, "optimizer": optax.sgd(1)},
        "optimizer",
    ),
    "learning_rate": (X, {"learning_rate": -1}, "learning_rate"),
    "restarts": (X, {"restarts": 0}, "restarts"),
    "max_iter": (X, {"max_iter": 1.5}, "max_iter"),
    "dof and alpha": (X, {"dof": 2, "alpha": 0.5}, "alpha"),
    "dof": (X, {"dof": 0}, "dof"),
}


@pytest.mark.parametrize(("x", "options", "message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS)
def test_invalid_input_raises_before_the_descent(run_tsne, x, options, message, monkeypatch):
    monkeypatch.setattr(Engine, "advance", None)
    with pytest.raises((ValueError, TypeError), match=message):
        run_tsne(x, **options)
