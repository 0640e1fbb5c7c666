"""Animations of a descent, or of a sequence of aligned embeddings."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tsne_init._descent.result import TSNEResult
from tsne_init._plot import colors, scatter
from tsne_init._plot.colors import Palette
from tsne_init._plot.comparison import Comparison
from tsne_init._util import extras, inputs
from tsne_init._util.inputs import Data

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation

type Run = TSNEResult | Sequence[TSNEResult]

AXIS_LIMIT = 1.05  # frames are scaled to [-1, 1]


class _Track(NamedTuple):
    """The content of one panel."""

    times: np.ndarray  # (n_keyframes,), increasing
    keyframes: list[np.ndarray]  # each (n_samples, 2), within [-1, 1]
    captions: list[str]
    is_interpolated: bool

    def get_frame(self, time: float) -> tuple[np.ndarray, str]:
        """Returns the coordinates and the caption. The last keyframe is held."""
        index = max(int(np.searchsorted(self.times, time, "right")) - 1, 0)
        if not self.is_interpolated or index == len(self.times) - 1:
            return self.keyframes[index], self.captions[index]
        fraction = (time - self.times[index]) / (self.times[index + 1] - self.times[index])
        frame = (1 - fraction) * self.keyframes[index] + fraction * self.keyframes[index + 1]
        return frame, self.captions[index + round(fraction)]


def animate(
    runs: Run | Comparison | Mapping[str, Run],
    labels: Data | None = None,
    *,
    palette: "Palette | None" = None,
    fps: float = 10,
    frames_per_step: int = 5,
    captions: Sequence[str] | None = None,
) -> "FuncAnimation":
    """Animates a descent, or a sequence of embeddings of the same samples, in 1 or 2 dimensions.

    The frames of a descent are each scaled to fill the panel. Sequences share one scale over all
    steps and panels, and are interpolated linearly.

    Args:
      runs: A result that was run with `record_every`, or a list of results as `embed_sequence`
        returns it. A `Comparison`, or a mapping from titles to either, gives a panel for each.
      labels: A class or a value for each sample, as for `plot`. A `Comparison` has its own.
      palette: As for `plot`.
      fps: Frames per second.
      frames_per_step: The number of frames from one embedding of a sequence to the next.
      captions: Plain text for each embedding of a sequence; None is "step 0", "step 1" and so on.

    Returns:
      A Matplotlib animation. It plays as a notebook cell's value, and `.save("run.gif")` writes it.
    """
    inputs.check_positive("fps", fps)
    inputs.check_integer("frames_per_step", frames_per_step, 1)
    if isinstance(runs, Comparison):
        labels = runs.labels if labels is None else labels
        runs = runs.results
    panels: Mapping[str, Any] = runs if isinstance(runs, Mapping) else {"": runs}
    if panels and all(isinstance(run, Sequence) for run in panels.values()):
        tracks = _make_sequence_tracks(list(panels.values()), frames_per_step, captions)
        times = np.arange(max(track.times[-1] for track in tracks) + 1)
    else:
        tracks = [_make_descent_track(run) for run in panels.values() or [None]]
        times = np.unique(np.concatenate([track.times for track in tracks]))
    prefixes = [f"{title}\n" if title != "" else "" for title in panels]
    titles = [prefix + track.captions[0] for prefix, track in zip(prefixes, tracks, strict=True)]
    figure = scatter.plot_panels(titles, [track.keyframes[-1] for track in tracks], labels, palette)
    axes = [ax for ax in figure.axes if not ax.axison]  # without the color bar
    for ax in axes:
        ax.set_aspect("equal", adjustable="box")
        ax.set(xlim=(-AXIS_LIMIT, AXIS_LIMIT), ylim=(-AXIS_LIMIT, AXIS_LIMIT))
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # otherwise each frame is drawn twice, and the panels shift
    orders = [
        scatter.compute_drawing_order(
            colors.compute_coloring(labels, None, len(track.keyframes[0]), palette)
        )
        for track in tracks
    ]

    def draw_frame(time: float) -> None:
        for ax, prefix, track, order in zip(axes, prefixes, tracks, orders, strict=True):
            coordinates, caption = track.get_frame(time)
            ax.collections[0].set_offsets(coordinates[order])
            ax.title.set_text(prefix + caption)

    def render_html() -> str:
        matplotlib = extras.import_optional("matplotlib", "plot")
        with matplotlib.rc_context({"animation.embed_limit": 1e6}):
            return animation.to_jshtml(default_mode="once")

    animation_class = extras.import_optional("matplotlib.animation", "plot").FuncAnimation
    animation = animation_class(figure, draw_frame, times.tolist(), interval=1000 / fps)
    animation._repr_html_ = render_html
    # A notebook would also display the open figure.
    extras.import_optional("matplotlib.pyplot", "plot").close(figure)
    return animation


def _make_descent_track(result: TSNEResult | None) -> _Track:
    if not (frames := getattr(result, "frames", None)):
        raise ValueError(
            "runs must all be lists of results, or all results with frames: pass record_every=5 to "
            "tsne or compare_inits"
        )
    iterations = sorted(frames)
    keyframes = [_normalize_sequences([[frames[iteration]]])[0][0] for iteration in iterations]
    return _Track(np.array(iterations), keyframes, [f"iteration {t}" for t in iterations], False)


def _make_sequence_tracks(
    sequences: list[Sequence[TSNEResult]], frames_per_step: int, captions: Sequence[str] | None
) -> list[_Track]:
    for sequence in sequences:
        if len(shapes := {np.shape(result) for result in sequence}) != 1:
            raise ValueError(
                f"a list in runs must hold embeddings of one shape, got shapes {sorted(shapes)}"
            )
    step_count = max(map(len, sequences))
    texts = (
        [f"step {step}" for step in range(step_count)]
        if captions is None
        else list(map(str, captions))
    )
    if len(texts) != step_count:
        raise ValueError(
            f"captions must have one entry for each of the {step_count} steps, got {len(texts)}"
        )
    return [
        _Track(frames_per_step * np.arange(len(keyframes)), keyframes, texts, True)
        for keyframes in _normalize_sequences(sequences)
    ]


def _normalize_sequences(sequences: Sequence[Sequence[Any]]) -> list[list[np.ndarray]]:
    """Centers each sequence as a whole, and scales all of them by one factor to fit [-1, 1]."""
    if (n_components := max(np.shape(sequence[0])[1] for sequence in sequences)) > 2:
        raise ValueError(f"runs must have 1 or 2 dimensions to be animated, got {n_components}")
    stacks = [np.stack([scatter.get_coordinates(y) for y in sequence]) for sequence in sequences]
    stacks = [stack - (stack.max((0, 1)) + stack.min((0, 1))) / 2 for stack in stacks]
    extents = np.max([stack.max((0, 1)) for stack in stacks], axis=0)
    scale = np.maximum(extents if n_components == 1 else extents.max(), 1e-30)
    return [list(stack / scale) for stack in stacks]
