"""Scatter plots: labels, colors, annotations and stretched edges."""

import io
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib import pyplot as plt
from matplotlib.colors import to_rgba
from scipy import sparse
from scipy.spatial.distance import pdist

from tests.support import make_blobs, sample_normal
from tsne_init import affinities, plot, tsne
from tsne_init._plot import edges

X, LABELS = make_blobs(300)
Y = X[:, :2] + sample_normal(300, 2)
GRAY = to_rgba("#CCCCCC")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_legend_names(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def find_rows_with_color(ax, color):
    points = ax.collections[0]
    has_color = (points.get_facecolors() == to_rgba(color)).all(1)
    return np.flatnonzero(np.isin(Y[:, 0], points.get_offsets()[has_color, 0])).tolist()


def test_labels_are_literal_text_and_color_their_points():
    names = np.array([r"$\oops$", "_hidden", "b", "c", "d"])
    ax = plot(Y, names[LABELS], title=r"$\no$")
    ax.figure.savefig(io.BytesIO())
    assert get_legend_names(ax) == list(names)
    assert find_rows_with_color(ax, "#0072B2") == list(range(0, 300, 5))


INTEGERS, STRINGS = [10, None, 2] * 100, ["CD10", None, "CD2"] * 100
COLUMNS_WITH_MISSING = {
    "list": STRINGS,
    "list with NaN": ["CD10", np.nan, "CD2"] * 100,
    "list with NA": ["CD10", pd.NA, "CD2"] * 100,
    "pandas strings": pd.Series(STRINGS, dtype="string"),
    "pandas frame": pd.DataFrame({"type": STRINGS}),
    "polars strings": pl.Series(STRINGS),
    "polars categorical": pl.Series(STRINGS, dtype=pl.Categorical),
    "pyarrow dictionary": pa.chunked_array([pa.array(STRINGS).dictionary_encode()]),
    "pyarrow array": pa.array(STRINGS),
    "masked strings": np.ma.masked_equal(["CD10", "x", "CD2"] * 100, "x"),
    "integers with NaN": np.array(INTEGERS, float),
    "integers with NA": [10, pd.NA, 2] * 100,
    "masked integers": np.ma.masked_equal([10, -1, 2] * 100, -1),
    "pandas integers": pd.Series(INTEGERS, dtype="Int64"),
    "pandas array of integers": pd.array(INTEGERS, dtype="Int64"),
    "categorical of integers": pd.Categorical(INTEGERS),
    "polars integers": pl.Series(INTEGERS),
    "pyarrow integers": pa.chunked_array([INTEGERS]),
}


@pytest.mark.parametrize("name", COLUMNS_WITH_MISSING)
def test_missing_labels_are_gray_and_classes_sort_naturally(name):
    ax = plot(Y, COLUMNS_WITH_MISSING[name])
    assert get_legend_names(ax) == (["2", "10"] if "integers" in name else ["CD2", "CD10"])
    assert find_rows_with_color(ax, GRAY) == list(range(1, 300, 3))
    assert (ax.collections[0].get_facecolors()[:100] == GRAY).all()  # drawn first
    if "integers" in name:
        points = plot(Y, values=COLUMNS_WITH_MISSING[name]).collections[0]
        assert (points.get_clim(), points.get_array().count()) == ((2, 10), 200)


def test_categorical_keeps_its_order_for_any_class_count():
    order = list(range(60, -1, -1))
    categorical = pd.Categorical.from_codes(np.arange(300) % 62 - 1, order)
    enum = pl.Series((np.arange(300) % 61).astype(str), dtype=pl.Enum(map(str, order)))
    for labels in (categorical, pd.Series(categorical), enum):
        assert get_legend_names(plot(Y, labels)) == list(map(str, order))


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_values_get_a_labeled_color_bar_on_a_subfigure(n_components):
    figure = plt.figure()
    ax = figure.subfigures(1, 2)[0].add_subplot(projection="3d" if n_components == 3 else None)
    values = np.where(LABELS, X[:, 0], np.nan)
    plot(X[:, :n_components], values, ax=ax, vmin=-1, vmax=2, colorbar_label=r"$\no$")
    figure.savefig(io.BytesIO())
    assert (figure.axes[1].get_ylim(), figure.axes[1].get_ylabel()) == ((-1, 2), r"$\no$")


def test_sparse_values_size_and_palette():
    points = plot(Y, values=sparse.csc_matrix(X)[:, 3], size=7, palette="magma").collections[0]
    np.testing.assert_array_equal(np.sort(points.get_array()), np.sort(X[:, 3]))
    assert (points.get_sizes(), points.get_cmap().name) == ([7], "magma")
    for palette in ({2: "red"}, ["k", "k", "red", "k", "k"]):
        assert find_rows_with_color(plot(Y, LABELS, palette=palette), "red") == [*range(2, 300, 5)]


@pytest.mark.parametrize("class_count", [10, 30, 100])
def test_default_colors_are_distinct(class_count):
    ax = plot(Y, pd.Categorical(np.arange(300) % class_count))
    colors = np.unique(ax.collections[0].get_facecolors(), axis=0)
    assert len(colors) == class_count
    assert pdist([*colors, GRAY, to_rgba("white")]).min() > (0.1 if class_count <= 30 else 0.05)


def test_rare_class_is_drawn_last_with_larger_markers():
    points = plot(sample_normal(20_000, 2), np.arange(20_000) < 12).collections[0]
    assert (points.get_facecolors()[-12:] == to_rgba("#E69F00")).all()
    assert points.get_sizes()[-12:].min() > 10 * points.get_sizes()[:-12].max()


def test_name_is_on_the_larger_cluster_of_its_class():
    y = 20 * np.column_stack([LABELS, np.arange(300) % 3 == 0]) + 3 * sample_normal(300, 2)
    ax = plot(y, np.char.add("$", LABELS.astype(str)), annotate=True)
    ax.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in ax.texts] == [f"${i}" for i in range(5)]
    expected = np.column_stack([20 * np.arange(5), np.zeros(5)])
    np.testing.assert_allclose([text.get_position() for text in ax.texts], expected, atol=5)


def test_names_cover_neither_each_other_nor_small_clusters():
    labels = np.arange(600) % 30
    y = sample_normal(30, 2, seed=1)[labels] + 0.02 * sample_normal(600, 2)
    ax = plot(y, np.char.add("Cell type ", labels.astype(str)), annotate=True)
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert len(boxes) == 30
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    is_covered = [any(box.contains(*xy) for box in boxes) for xy in ax.transData.transform(y)]
    assert np.bincount(labels, is_covered).max() < 10


@pytest.mark.parametrize("n_components", [1, 2, 3])
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_stretched_edges_cross_exactly_the_false_gaps(n_components, method, monkeypatch):
    monkeypatch.setattr(edges, "BATCH_ENTRIES", 100)
    x = np.arange(300.0)[:, None] * np.ones(n_components)
    p = affinities(x, 10, method=method)
    assert len(plot(x, stretched_edges=p).collections) == 1
    y = x + 100 * (x // 100)  # gaps after samples 99 and 199
    endpoints = edges.find_stretched_edges(p, y)
    assert set(map(tuple, endpoints // 100)) == {(0, 1), (1, 2)}
    ax = plot(y, LABELS, stretched_edges=p, annotate=True)
    ax.figure.draw_without_rendering()
    assert len(ax.collections[1].get_segments()) == len(endpoints)


def test_limited_edge_count_still_shows_the_narrower_gap(monkeypatch):
    x = np.stack(np.meshgrid(np.arange(6.0), np.arange(50.0)), -1).reshape(300, 2)
    y = x + np.array([0, 0, 30, 30, 70, 70])[x[:, :1].astype(int)] * [1, 0]
    result = tsne(x, init=y, perplexity=10, max_iter=0)
    monkeypatch.setattr(edges, "MAX_EDGE_COUNT", 30)
    segments = np.array(plot(result, stretched_edges=True).collections[1].get_segments())
    assert len(segments) == 30
    assert set(map(tuple, segments[:, :, 0].round())) == {(1, 32), (33, 74)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS, "palette": ["k", "r"]}, "5 classes, got 2"),
        ({"labels": np.arange(300) % 14, "palette": "tab10"}, "14 classes, got 10"),
        ({"labels": LABELS[1:]}, r"labels must have shape \(300,\)"),
        ({"labels": LABELS, "vmax": 1}, "require values"),
        ({"values": LABELS, "vmin": 2, "vmax": 1}, "vmin=2"),
        ({"values": ["a"] * 300}, "numeric"),
        ({"stretched_edges": True}, "TSNEResult"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plot(Y, **options)
