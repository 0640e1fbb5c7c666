"""The scikit-learn interface."""

import inspect
import pickle
import pickletools
import threading

import numpy as np
import pandas as pd
import pytest
import sklearn.manifold
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from tests.support import assert_reproducible, make_blobs, skip_unless_deterministic
from tsne_init import TSNE, tsne

X, LABELS = make_blobs(400)


@pytest.mark.filterwarnings("ignore")
def test_passes_the_estimator_checks():
    skip_unless_deterministic()
    results = check_estimator(TSNE(perplexity=5, max_iter=100))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_accepts_every_parameter_of_scikit_learn():
    baseline = sklearn.manifold.TSNE(random_state=0).get_params()
    baseline = {name: value for name, value in baseline.items() if value != "deprecated"}
    assert baseline.keys() <= inspect.signature(TSNE).parameters.keys()
    estimator = TSNE(**baseline).fit(X[:300])
    expected = tsne(X[:300], early_exaggeration=12, max_iter=estimator.n_iter_)
    assert_reproducible(estimator.embedding_, expected.embedding)
    assert_reproducible(
        [estimator.kl_divergence_, estimator.learning_rate_], [expected.kl_divergence, 300 / 48]
    )


def test_works_with_pipeline_clone_set_output_and_pickle():
    frame = pd.DataFrame(X, index=np.arange(400) + 1000).add_prefix("x")
    pipeline = clone(make_pipeline(PCA(5), TSNE(random_state=0))).set_output(transform="pandas")
    fitted = pipeline.fit_transform(frame[:300])
    assert list(fitted.columns) == ["tsne0", "tsne1"]
    placed = pickle.loads(pickle.dumps(pipeline)).transform(frame)
    pd.testing.assert_frame_equal(placed[:300], fitted)


def test_numeric_learning_rate_runs_as_long_as_in_scikit_learn():
    estimator = TSNE(learning_rate=50, random_state=0).fit(X[:200])
    baseline = sklearn.manifold.TSNE(learning_rate=50, random_state=0).fit(X[:200])
    assert estimator.n_iter_ == (baseline.max_iter or 1000)  # None stands for 1000 in version 1.6
    assert estimator.kl_divergence_ < 1.1 * baseline.kl_divergence_


def test_n_jobs_limits_the_threads():
    seen = set()

    def metric(a, b):
        seen.add(threading.get_ident())
        return abs(a[0] - b[0])

    TSNE(metric=metric, n_jobs=1, max_iter=0).fit(X[:300])
    assert len(seen - {threading.get_ident()}) == 1


def test_pickle_refers_only_to_public_classes():
    fitted = TSNE(metric="cosine", max_iter=0).fit(X[:300])
    expected, pickled = fitted.transform(X[300:]), pickle.dumps(fitted)
    names = {name for _, name, _ in pickletools.genops(pickled) if isinstance(name, str)}
    assert {name for name in names if name.startswith(("tsne_init", "jax"))} == {"tsne_init"}
    np.testing.assert_array_equal(pickle.loads(pickled).transform(X[300:]), expected)
