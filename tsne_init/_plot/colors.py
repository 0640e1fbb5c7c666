"""Maps class labels or continuous values to colors."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tsne_init._util import extras, tables
from tsne_init._util.inputs import Data

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

type Palette = "str | Colormap | Sequence | Mapping"

# Colors by Okabe and Ito, and three by Tol, which remain distinct under color vision deficiency.
DEFAULT_PALETTE = [
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9",
    "#D55E00", "#332288", "#BBBB33", "#882255", "#555555",
]  # fmt: skip
MISSING_COLOR = "#CCCCCC"
MAX_NUMERIC_CLASSES = 40  # labels with more distinct integers are treated as values
MAX_QUALITATIVE_COLORS = 40  # a colormap with more colors is treated as continuous


class LabelClass(NamedTuple):
    name: str
    color: np.ndarray  # RGBA
    rows: np.ndarray


class Coloring(NamedTuple):
    """The colors of the points.

    Attributes:
      point_colors: RGBA (n_samples, 4), or values (n_samples,) for `colormap`.
      is_present: (n_samples,), False where the label or value is missing.
      classes: The non-empty classes, in the order of the legend.
      colormap: None unless the points are colored by value.
    """

    point_colors: np.ndarray
    is_present: np.ndarray
    classes: list[LabelClass]
    colormap: "Colormap | None" = None


def compute_coloring(
    labels: Data | None, values: Data | None, n_samples: int, palette: "Palette | None"
) -> Coloring:
    if labels is not None and values is not None:
        raise ValueError("pass labels or values, not both")
    if values is not None:
        return _color_by_value(*tables.read_column(values, n_samples, "values"), palette)
    if labels is None:
        return Coloring(
            _choose_colors([None], palette).repeat(n_samples, 0), np.ones(n_samples, bool), []
        )
    entries, is_present = tables.read_column(labels, n_samples, "labels")
    categories = tables.get_categories(labels)
    if categories is None and _is_continuous(entries):
        return _color_by_value(entries, is_present, palette)
    names, present_codes = _encode_classes(entries, categories)
    codes = np.full(n_samples, -1)
    codes[is_present] = present_codes
    missing_color = extras.import_optional("matplotlib.colors", "plot").to_rgba(MISSING_COLOR)
    colors = np.vstack([_choose_colors(names, palette), missing_color])
    order = np.argsort(codes, kind="stable")
    members = np.split(order, np.searchsorted(codes[order], np.arange(len(names))))[1:]
    classes = map(LabelClass, map(str, names), colors, members)
    return Coloring(colors[codes], is_present, [entry for entry in classes if len(entry.rows)])


def _color_by_value(
    entries: np.ndarray, is_present: np.ndarray, palette: "Palette | None"
) -> Coloring:
    matplotlib = extras.import_optional("matplotlib", "plot")
    if not isinstance(palette, str | matplotlib.colors.Colormap | None):
        raise ValueError(f"palette must be a colormap or its name for values, got {palette!r}")
    values = np.full(len(is_present), np.nan)
    try:
        values[is_present] = entries
    except (TypeError, ValueError) as error:
        raise TypeError(f"values must be numeric; pass classes as labels: {error}") from None
    colormap = matplotlib.colormaps.get_cmap(palette or "viridis").with_extremes(bad=MISSING_COLOR)
    return Coloring(values, is_present, [], colormap)


def _is_continuous(entries: np.ndarray) -> bool:
    if entries.dtype.kind not in "iuf":
        return False
    distinct = np.unique(entries[np.isfinite(entries)])
    return len(distinct) > MAX_NUMERIC_CLASSES or bool((distinct % 1).any())


def _encode_classes(entries: np.ndarray, categories: list | None) -> tuple[list, np.ndarray]:
    """Returns the class names in order, and the index of each entry's class."""
    if entries.dtype.kind == "f" and np.all((abs(entries) < 2**53) & (entries == entries.round())):
        entries = entries.astype(np.int64)  # NaN forces integer labels into a float array
    if entries.dtype.kind in "Mm":  # `tolist` would turn nanoseconds into integers
        entries = entries.astype(f"{entries.dtype.kind}8[us]")
    keys: list[Any] = entries.tolist()
    names = categories or extras.import_optional("natsort", "plot").natsorted(dict.fromkeys(keys))
    indices = {name: index for index, name in enumerate(names)}
    return names, np.fromiter(map(indices.__getitem__, keys), np.intp, len(keys))


def _choose_colors(names: list, palette: "Palette | None") -> np.ndarray:
    """Returns RGBA colors (n_classes, 4)."""
    matplotlib, count = extras.import_optional("matplotlib", "plot"), len(names)
    if palette is None and count <= len(DEFAULT_PALETTE):
        colors = DEFAULT_PALETTE
    elif palette is None:  # each of its 256 colors is as far as possible from all earlier ones
        colors = np.resize(extras.import_optional("colorcet", "plot").glasbey_dark, count).tolist()
    elif isinstance(palette, str | matplotlib.colors.Colormap):
        colormap = matplotlib.colormaps.get_cmap(palette)
        is_qualitative = colormap.N <= MAX_QUALITATIVE_COLORS
        colors = list(
            colormap(np.arange(colormap.N) if is_qualitative else np.linspace(0, 1, count))
        )
    elif isinstance(palette, Mapping):
        by_text = {str(name): color for name, color in palette.items()}
        colors = [palette.get(name, by_text.get(str(name), MISSING_COLOR)) for name in names]
    else:
        colors = list(palette)  # type: ignore[arg-type]
    if len(colors) < count:
        raise ValueError(
            f"palette must have a color for each of the {count} classes, got {len(colors)} colors. "
            "The default palette has enough"
        )
    return matplotlib.colors.to_rgba_array(colors[:count])
