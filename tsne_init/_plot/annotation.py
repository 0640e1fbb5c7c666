"""Class names: in a legend, or on the embedding without overlapping."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial import KDTree

from tsne_init._plot.colors import LabelClass
from tsne_init._util import extras

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # `$` and `_` are literal
LEGEND_ROW_COUNT = 25
MAX_NORMAL_FONT_CLASSES = 20
CLASS_SAMPLE_SIZE = 200
MAX_ARRANGED_LABELS = 150  # more labels than this cannot be separated on one figure
# A label's candidate positions lie on a spiral around its anchor. Lengths are in points (1/72 in).
CANDIDATE_COUNT, MAX_OFFSET, PADDING = 500, 150.0, 2.5
# A position costs its offset, plus this times the squared fraction that it hides of each class.
HIDDEN_CLASS_COST = 150.0
OVERLAP_COST = 1e4


def draw_legend(ax: "Axes", classes: list[LabelClass]) -> None:
    line_class = extras.import_optional("matplotlib.lines", "plot").Line2D
    legend = ax.legend(
        [line_class([], [], marker="o", linestyle="", color=entry.color) for entry in classes],
        ["-"] * len(classes),  # `legend` would drop a name that starts with an underscore
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        ncols=-(-len(classes) // LEGEND_ROW_COUNT),
        handletextpad=0,
        fontsize=_choose_font_size(classes),
    )
    for text, entry in zip(legend.get_texts(), classes, strict=True):
        text.set(text=entry.name, **PLAIN_TEXT)


def annotate_classes(ax: "Axes", y: np.ndarray, classes: list[LabelClass]) -> None:
    """Writes each name at the densest part of its class, or beside it with a leader line."""
    effects = extras.import_optional("matplotlib.patheffects", "plot")
    style: dict[str, Any] = PLAIN_TEXT | {
        "ha": "center",
        "va": "center",
        "fontsize": _choose_font_size(classes),
        "path_effects": [effects.withStroke(linewidth=2.5, foreground="white")],
        "in_layout": False,
    }
    samples = [y[entry.rows[:: -(-len(entry.rows) // CLASS_SAMPLE_SIZE)]] for entry in classes]
    anchors = np.array([_find_densest_point(sample) for sample in samples])
    add_text: Any = ax.text  # takes two or three coordinates
    texts = [
        add_text(*anchor, entry.name, **style)
        for anchor, entry in zip(anchors, classes, strict=True)
    ]
    if y.shape[1] == 3 or len(classes) > MAX_ARRANGED_LABELS:
        return
    figure: Any = ax.get_figure(root=True)
    figure.draw_without_rendering()  # fixes the layout and the axis limits
    scale, to_pixels = 72 / figure.dpi, ax.transData.transform
    half_sizes = scale * np.array([text.get_window_extent().size for text in texts]) / 2 + PADDING
    offsets = _choose_offsets(
        scale * to_pixels(anchors),
        half_sizes,
        [scale * to_pixels(sample) for sample in samples],
        scale * ax.bbox.get_points(),
    )
    to_data = ax.transData.inverted().transform
    for text, anchor, offset, half_size in zip(texts, anchors, offsets, half_sizes, strict=True):
        text.set_position(tuple(to_data(to_pixels(anchor) + offset / scale)))
        # The line ends where it enters the label's box.
        if (ratio := (abs(offset) / (half_size - PADDING / 2)).max()) > 1:
            end = to_data(to_pixels(anchor) + offset * (1 - 1 / ratio) / scale)
            line_class = extras.import_optional("matplotlib.lines", "plot").Line2D
            ax.add_artist(line_class(*np.transpose([anchor, end]), color="black", linewidth=0.6))


def _choose_font_size(classes: list[LabelClass]) -> str | None:
    return "small" if len(classes) > MAX_NORMAL_FONT_CLASSES else None


def _find_densest_point(points: np.ndarray) -> np.ndarray:
    """A mean or median could fall between two clusters of one class."""
    radii = KDTree(points).query(points, [-(-len(points) // 3)])[0]
    return points[radii.argmin()]


def _choose_offsets(
    anchors: np.ndarray, half_sizes: np.ndarray, samples: list[np.ndarray], bounds: np.ndarray
) -> np.ndarray:
    """Returns an offset (n_labels, 2) for each label, chosen greedily by cost.

    Args:
      anchors: (n_labels, 2), the preferred centers.
      half_sizes: (n_labels, 2), half the width and height of each label.
      samples: The positions (sample_size, 2) of some points of each class.
      bounds: (2, 2), the lower left and upper right corners of the axes.
    """
    steps = np.arange(CANDIDATE_COUNT)
    radii, angles = MAX_OFFSET * (steps / CANDIDATE_COUNT) ** 0.75, steps * np.pi * (3 - 5**0.5)
    candidates = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    points = np.concatenate(samples)
    sizes = np.array([len(sample) for sample in samples])
    offsets, placed = np.zeros_like(anchors), list[int]()
    # Widely spread classes go first, because their labels can stay on their anchors.
    for index in np.argsort([-sample.std(0).sum() for sample in samples], kind="stable"):
        centers, half_size = anchors[index] + candidates, half_sizes[index]
        hides = abs(centers[:, :1] - points[:, 0]) < half_size[0]
        hides &= abs(centers[:, 1:] - points[:, 1]) < half_size[1]
        separations = abs(centers[:, None] - (anchors + offsets)[placed])
        overlap_counts = (separations < half_size + half_sizes[placed]).all(2).sum(1)
        is_outside = ((centers - half_size < bounds[0]) | (centers + half_size > bounds[1])).any(1)
        hidden_fractions = np.add.reduceat(hides, sizes.cumsum() - sizes, 1, np.int32) / sizes
        costs = radii + HIDDEN_CLASS_COST * np.square(hidden_fractions).sum(1)
        offsets[index] = candidates[(costs + OVERLAP_COST * (overlap_counts + is_outside)).argmin()]
        placed.append(index)
    return offsets
