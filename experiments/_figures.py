"""The Matplotlib style that all figures share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

# The colorblind-safe palette of Okabe and Ito.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999"]


def create_subplots(
    row_count: int, column_count: int, width: float = 3.6, height: float = 3.0
) -> tuple[Figure, Any]:
    """Returns a figure and its flattened axes. `width` and `height` are inches per subplot."""
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False).ravel()
    for ax in axes:
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure: Figure, path: Path, dpi: int = 100) -> None:
    """Writes an indexed-color PNG, which is a third of the size of an RGB one."""
    figure.savefig(path, dpi=dpi)
    image = Image.open(path).convert("RGB").quantize(255, Image.Quantize.MEDIANCUT)
    image.save(path, optimize=True)
    print(f"wrote {path}")
