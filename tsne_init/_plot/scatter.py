"""A scatter plot of an embedding, for any number of samples."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.result import TSNEResult
from tsne_init._plot import annotation, colors, edges
from tsne_init._plot.annotation import PLAIN_TEXT
from tsne_init._plot.colors import Coloring, Palette
from tsne_init._util import extras, inputs
from tsne_init._util.inputs import Data

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_LEGEND_CLASSES = 100
MAX_PANEL_COLUMNS = 5
LEGEND_INCHES = 0.8  # the width that a new figure reserves for a legend or color bar
MAX_VECTOR_POINTS = 5000  # more are rasterized in a PDF or SVG file
# Areas in square points. A rare class has larger markers, so that they sum to `MIN_CLASS_AREA`.
MIN_MARKER_AREA, MAX_MARKER_AREA, MAX_RARE_MARKER_AREA, MIN_CLASS_AREA = 0.25, 30, 16, 200
RARE_CLASS_FRACTION = 0.25  # a rare class is smaller than this fraction of the mean class


def plot(
    embedding: ArrayLike | TSNEResult,
    labels: Data | None = None,
    *,
    values: Data | None = None,
    ax: "Axes | None" = None,
    title: str | None = None,
    legend: bool = True,
    annotate: bool = False,
    size: float | None = None,
    palette: "Palette | None" = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar_label: str | None = None,
    stretched_edges: bool | Affinities = False,
) -> "Axes":
    """Draws an embedding of 1, 2 or 3 dimensions.

    Args:
      embedding: An array (n_samples, n_components), or a `TSNEResult`.
      labels: The class of each sample. Classes are in the order of a categorical column, or else in
        natural order. Numbers are treated as `values` if they are not integers, or if more than 40
        are distinct. Missing labels are gray, and rare classes are drawn on top.
      values: A number for each sample, dense or as a sparse column, shown with a color bar.
      ax: The axes to draw on; None creates a figure.
      title: Plain text.
      legend: Whether to draw the color bar, or a legend of up to 100 classes.
      annotate: Whether to write each class's name on the embedding, instead of in a legend. In 1
        and 2 dimensions, names are moved so that they hide neither each other nor small clusters.
      size: The area of a marker in square points. None chooses it from the number of samples, and
        enlarges the markers of rare classes.
      palette: A Matplotlib colormap or its name. For classes, also a list of colors or a mapping
        from class to color.
      vmin: The value at the lower end of the color bar; None for the minimum.
      vmax: The value at its upper end; None for the maximum.
      colorbar_label: Plain text.
      stretched_edges: Whether to draw lines between close neighbors in the data that are far apart
        in the embedding. A bundle of lines across a gap shows that the data has no such gap. If
        `embedding` is an array, pass the affinity matrix P instead of True.

    Returns:
      The Matplotlib axes.
    """
    y = get_coordinates(embedding)
    coloring = colors.compute_coloring(labels, values, len(y), palette)
    p = _get_affinities(embedding, stretched_edges, len(y))
    if size is not None:
        inputs.check_positive("size", size)
    if coloring.colormap is None and (vmin, vmax, colorbar_label) != (None, None, None):
        raise ValueError("vmin, vmax and colorbar_label require values=, got classes or no colors")
    if vmin is not None and vmax is not None and not vmin < vmax:
        raise ValueError(f"vmin must be less than vmax, got vmin={vmin!r} and vmax={vmax!r}")
    owns_figure = ax is None
    if ax is None:
        pyplot = extras.import_optional("matplotlib.pyplot", "plot")
        figure = pyplot.figure(figsize=(7, 6), layout="constrained")
        ax = figure.add_subplot(projection="3d" if y.shape[1] == 3 else None)
    assert ax is not None
    order = compute_drawing_order(coloring)
    style: dict[str, Any] = {
        "c": coloring.point_colors[order],
        "s": size or _compute_marker_areas(ax, coloring, order),
        "cmap": coloring.colormap,
        "vmin": vmin,
        "vmax": vmax,
        "linewidths": 0,
        "rasterized": len(y) > MAX_VECTOR_POINTS,
        "plotnonfinite": True,
    }
    collection = ax.scatter(*y[order].T, **style)
    n_components = np.shape(embedding)[1]
    if p is not None:
        edges.draw_edges(ax, y[edges.find_stretched_edges(p, y[:, :n_components])])
    ax.set_aspect("auto" if n_components == 1 else "equal", adjustable="datalim")
    ax.set_axis_off()  # t-SNE coordinates have no units
    if title is not None:
        ax.set_title(title, **PLAIN_TEXT)
    if coloring.colormap is not None and legend:
        ax.figure.colorbar(collection, ax=ax, shrink=0.7).set_label(
            colorbar_label or "", **PLAIN_TEXT
        )
    elif annotate and coloring.classes:
        annotation.annotate_classes(ax, y, coloring.classes)
    elif legend and 0 < len(coloring.classes) <= MAX_LEGEND_CLASSES:
        annotation.draw_legend(ax, coloring.classes)
        if owns_figure:
            _widen_for_legend(ax)
    return ax


def plot_panels(
    titles: list[str], embeddings: list[np.ndarray], labels: Data | None, palette: "Palette | None"
) -> "Figure":
    """Draws a grid of embeddings of the same samples, with one legend."""
    row_count = -(-len(titles) // MAX_PANEL_COLUMNS)
    column_count, inches = -(-len(titles) // row_count), 3 if len(titles) > 1 else 4.5
    figure = extras.import_optional("matplotlib.pyplot", "plot").figure(
        figsize=(inches * column_count + LEGEND_INCHES, 1.1 * inches * row_count),
        layout="constrained",
    )
    for index, (title, y) in enumerate(zip(titles, embeddings, strict=True), 1):
        projection = "3d" if y.shape[1] == 3 else None
        ax = figure.add_subplot(row_count, column_count, index, projection=projection)
        plot(y, labels, ax=ax, title=title, legend=index == column_count, palette=palette)
        _widen_for_legend(ax)
    return figure


def get_coordinates(embedding: ArrayLike | TSNEResult) -> np.ndarray:
    """Returns (n_samples, 2) or (n_samples, 3). A 1-D embedding gets a random second coordinate."""
    y = inputs.as_matrix(embedding, "embedding", min_rows=1)
    if y.shape[1] > 3:
        raise ValueError(f"embedding must have 1, 2 or 3 columns to be drawn, got {y.shape[1]}")
    return np.column_stack([y, np.random.default_rng(1).random(len(y))]) if y.shape[1] == 1 else y


def compute_drawing_order(coloring: Coloring) -> np.ndarray:
    """Returns a random permutation with missing labels first and rare classes last."""
    layers = coloring.is_present.astype(np.int8)
    for rows in _get_rare_classes(coloring):
        layers[rows] = 2
    order = np.random.default_rng(0).permutation(len(layers))
    return order[np.argsort(layers[order], kind="stable")]


def _widen_for_legend(ax: "Axes") -> None:
    """Otherwise a wide legend would shrink the embedding."""
    if (legend := ax.get_legend()) is not None:
        figure: Any = ax.figure
        extra_inches = legend.get_window_extent().width / figure.dpi - LEGEND_INCHES
        figure.set_figwidth(figure.get_figwidth() + max(extra_inches, 0))


def _get_rare_classes(coloring: Coloring) -> list[np.ndarray]:
    max_size = RARE_CLASS_FRACTION * len(coloring.is_present) / max(len(coloring.classes), 1)
    return [entry.rows for entry in coloring.classes if len(entry.rows) < max_size]


def _compute_marker_areas(ax: "Axes", coloring: Coloring, order: np.ndarray) -> float | np.ndarray:
    axes_area = ax.bbox.width * ax.bbox.height * (72 / ax.figure.dpi) ** 2
    area = float(np.clip(0.05 * axes_area / len(order) ** 0.9, MIN_MARKER_AREA, MAX_MARKER_AREA))
    # Among hundreds of classes, the rare ones must not cover the others.
    class_area = min(MIN_CLASS_AREA, area * len(order) / max(len(coloring.classes), 1))
    areas = np.full(len(order), area)
    for rows in _get_rare_classes(coloring):
        areas[rows] = max(area, min(class_area / len(rows), MAX_RARE_MARKER_AREA))
    return areas[order] if (areas > area).any() else area


def _get_affinities(
    embedding: ArrayLike | TSNEResult, stretched_edges: bool | Affinities, n_samples: int
) -> Affinities | None:
    if isinstance(stretched_edges, Affinities):
        if stretched_edges.n != n_samples:
            raise ValueError(
                f"stretched_edges must be a P of {n_samples} samples, got {stretched_edges.n}"
            )
        return stretched_edges
    if not isinstance(stretched_edges, bool | np.bool_):
        raise TypeError(
            f"stretched_edges must be a bool or an Affinities, got {type(stretched_edges).__name__}"
        )
    if stretched_edges and not isinstance(embedding, TSNEResult):
        raise ValueError(
            "stretched_edges=True requires a TSNEResult. For an array, pass "
            "stretched_edges=tsne_init.affinities(x)"
        )
    return embedding.affinities if stretched_edges and isinstance(embedding, TSNEResult) else None
