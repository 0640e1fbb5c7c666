"""Files written by releases, which every later release must load. Never regenerate them."""

import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import optax
import pytest
from sklearn.base import clone

from tsne_init import Placer, TSNEResult, descend, kl_divergence

STORED = Path(__file__).parents[1] / "stored"
CONTINUED_EMBEDDINGS = json.loads((STORED / "tsne-continued-format-2.json").read_text())
NOVELTIES = json.loads((STORED / "placer-novelty-format-2.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def load_pickle(name):
    return pickle.loads(lzma.decompress((STORED / name).read_bytes()))


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("[TP]*.pickle.xz")))
def test_pickled_estimator_or_placer_reproduces_its_positions(name):
    """Each file holds a pickled `TSNE` or `Placer`, new samples, and their positions."""
    pickled, samples, expected = load_pickle(name)
    loaded = pickle.loads(pickled)
    np.testing.assert_allclose(loaded.transform(samples), expected, atol=1e-3)
    if name.startswith("TSNE"):
        assert clone(loaded).get_params() == loaded.get_params()


@pytest.mark.parametrize("name", NOVELTIES)
def test_saved_placer_reproduces_positions_and_novelty(name):
    _, samples, expected = load_pickle(f"Placer-{name}-format-2.pickle.xz")
    placement = Placer.load(STORED / f"{name}-format-2.placer").place(samples)
    np.testing.assert_allclose(placement.positions, expected, atol=1e-3)
    np.testing.assert_allclose(placement.novelty, NOVELTIES[name], atol=0.03)


def test_format_1_result_loads_and_resumes():
    result = TSNEResult.load(STORED / "format-1.tsne")
    assert (result.n_iter, result.embedding.shape) == (120, (40, 2))
    assert list(result.kl_history) == [100, 120]
    kl = kl_divergence(result.affinities, result.embedding)
    np.testing.assert_allclose(kl, result.kl_divergence, rtol=1e-4)
    assert descend(result.affinities, result).kl_divergence < result.kl_divergence


@pytest.mark.parametrize("name", CONTINUED_EMBEDDINGS)
def test_format_2_result_resumes_as_in_its_release(name):
    """The JSON file holds each run's embedding after three more iterations."""
    result = TSNEResult.load(STORED / f"{name}-format-2.tsne")
    optimizer = optax.adam(0.5) if name == "adam" else None
    resumed = descend(result.affinities, result, optimizer=optimizer, max_iter=result.n_iter + 3)
    expected = np.array(CONTINUED_EMBEDDINGS[name])
    displacement = np.linalg.norm(expected - result.embedding)
    assert np.linalg.norm(resumed.embedding - expected) < 0.01 * displacement


@pytest.mark.parametrize("is_pickled", [False, True])
def test_format_2_result_keeps_every_attribute(is_pickled):
    if is_pickled:
        result = load_pickle("result-format-2.pickle.xz")
    else:
        result = TSNEResult.load(STORED / "default-format-2.tsne")
    assert result.source == {"metric": "cosine", "metric_params": None, "perplexity": 5, "seed": 3}
    assert (list(result.frames), list(result.kl_history)) == ([0, 60, 120], [100, 120])
    assert (len(result.restart_kls), min(result.restart_kls)) == (2, result.kl_divergence)
    assert (result.settings.alpha, result.settings.early_exaggeration) == (0.7, 12)
    assert (result.plan.search, result.plan.rows, result.recall) == ("exact", 43, 1)
    assert descend(result.affinities, result).kl_divergence < result.kl_divergence
