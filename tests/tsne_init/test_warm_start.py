"""Runs from an earlier embedding, among fixed samples, and over a sequence of times."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import tsne_init
from experiments.quality.measures import count_components
from tests.support import sample_normal
from tsne_init import descend, embed_sequence, tsne

pytestmark = pytest.mark.optimized

N = 1300
LABELS = np.arange(N) % 8
CENTERS, NOISE = sample_normal(8, 20, seed=1)[LABELS], sample_normal(N, 20)


def count_stranded_samples(y):
    return (LABELS[KDTree(y).query(y, 11)[1]] != LABELS[:, None]).any(1).sum()


@pytest.mark.parametrize("kind", ["earlier embedding", "large random"])
def test_large_initialization_reaches_the_quality_of_a_cold_run(kind):
    x = 2 * CENTERS + NOISE
    y0 = 50 * NOISE[:, :2] if kind == "large random" else tsne(0.6 * CENTERS + NOISE)
    warm, cold = tsne(x, init=y0), tsne(x)
    assert count_stranded_samples(warm.embedding) <= count_stranded_samples(cold.embedding) + 2
    assert warm.kl_divergence < 1.02 * cold.kl_divergence


def test_each_new_class_among_fixed_samples_forms_one_cluster():
    x, fixed = 1.5 * CENTERS + NOISE, (LABELS < 6) & (np.arange(N) < 1200)
    reference, y0 = tsne(x[fixed]), np.empty((N, 2))
    y0[fixed], y0[~fixed] = reference, tsne_init.Placer(x[fixed], reference).transform(x[~fixed])
    assert count_components(y0[LABELS == 6]) > 1
    y = descend(tsne_init.affinities(x), y0, fixed=fixed).embedding
    np.testing.assert_array_equal(y[fixed], reference.embedding)
    assert [count_components(y[label == LABELS]) for label in range(8)] == [1] * 8
    assert count_stranded_samples(y) <= count_stranded_samples(tsne(x).embedding) + 10


def test_sequence_is_aligned_and_as_good_as_cold_runs():
    xs = [
        scale * CENTERS + NOISE + scale * sample_normal(N, 20, seed=2) / 4
        for scale in (1, 1.3, 1.6)
    ]
    xs[2] = np.hstack([-xs[2][:, ::-1], np.zeros((N, 3))])  # other features, the same distances
    results = embed_sequence(x for x in xs)
    for x, previous, result in zip(xs[1:], results, results[1:], strict=False):
        movement = np.linalg.norm(result.embedding - previous.embedding, axis=1)
        assert np.median(movement) < 0.3 * previous.embedding.var(0).sum() ** 0.5
        assert result.kl_divergence < 1.02 * tsne(x).kl_divergence


@pytest.mark.parametrize(
    ("xs", "message"),
    [
        (NOISE, "one data matrix for each time"),
        ([], r"row counts \[\]"),
        ([NOISE, NOISE[1:]], r"row counts \[1300, 1299\]"),
        ([NOISE, np.nan * NOISE], r"xs\[1\].*NaN"),
    ],
)
def test_invalid_sequence_raises_before_any_run(xs, message, monkeypatch):
    monkeypatch.setattr("tsne_init._run.pipeline.add_affinities", None)
    with pytest.raises((TypeError, ValueError), match=message):
        embed_sequence(xs)
