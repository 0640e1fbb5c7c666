"""One progress bar for each public call, shared by its stages."""

import contextlib
import contextvars
from collections.abc import Iterator

from tqdm.auto import tqdm

_bar: contextvars.ContextVar[tqdm | None] = contextvars.ContextVar("bar", default=None)
_FORMAT = "t-SNE {percentage:3.0f}%|{bar}| {elapsed} {desc}"

SEARCH_WEIGHT, DESCENT_WEIGHT = 2, 3  # relative lengths of the stages


@contextlib.contextmanager
def open_bar(total: float, show: bool | None) -> Iterator[None]:
    """Opens a bar unless one is open. `show=None` shows it after 1 s in a terminal or notebook."""
    if _bar.get() is not None:
        yield
        return
    disable, delay = (None, 1) if show is None else (not show, 0)
    with tqdm(
        total=1.001 * total, disable=disable, delay=delay, leave=bool(show), bar_format=_FORMAT
    ) as bar:
        token = _bar.set(bar)
        try:
            yield
            bar.update(bar.total - bar.n)
        finally:
            _bar.reset(token)


def update_bar(work: float, stage: str) -> None:
    if (bar := _bar.get()) is not None:
        bar.set_description_str(stage, refresh=False)
        bar.update(work)
