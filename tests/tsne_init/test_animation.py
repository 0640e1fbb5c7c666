"""Animations of descents and of sequences of embeddings."""

import re

import numpy as np
import pytest

from tests.support import make_blobs
from tsne_init import animate, compare_inits, tsne

X, LABELS = make_blobs(300)


def test_descent_is_animated_from_the_initialization_to_the_result():
    comparison = compare_inits(X, inits=["random", "pca"], max_iter=25, record_every=10)
    result = comparison.results["pca"]
    assert (list(result.frames), list(result.kl_history)) == ([0, 10, 20, 25], [25])
    assert result.frames[0][:, 0].std() == pytest.approx(1e-4)
    np.testing.assert_array_equal(result.frames[25], result.embedding)
    html = animate(comparison, LABELS)._repr_html_()
    assert len(set(re.findall(r'data:image/png;base64,[^"]+', html))) == 4


def test_sequences_are_interpolated_on_common_axes():
    y = X[:, :2] - (X[:, :2].max(0) + X[:, :2].min(0)) / 2
    results = [tsne(X, init=scale * y, max_iter=0) for scale in (1, 2, 4)]
    runs = {"long": results, r"$\short$": results[:1]}
    animation = animate(runs, LABELS, frames_per_step=2, captions="abc")
    extents, titles = [], []
    for time in animation.new_frame_seq():
        animation._func(time)
        extents.append([ax.collections[0].get_offsets().max() for ax in animation._fig.axes])
        titles.append(animation._fig.axes[0].get_title())
    expected = np.transpose([[1, 1.5, 2, 3, 4], [1] * 5]) / 4
    np.testing.assert_allclose(extents, expected, rtol=1e-4)
    assert titles[::2] == ["long\na", "long\nb", "long\nc"]
    assert animation._repr_html_().count("data:image/png") == 5
    assert animate(results[:2])._repr_html_().count("data:image/png") == 6


def test_invalid_runs_raise():
    result = tsne(X, max_iter=0)
    for runs, message in (
        (result, "record_every"),
        ({"a": result, "b": [result]}, "all be lists"),
        ([], "one shape"),
        ([result, result.embedding[1:]], "one shape"),
        ([X[:, :3]], "1 or 2 dimensions"),
    ):
        with pytest.raises(ValueError, match=message):
            animate(runs)
