"""The embeddings of one data set from several initializations."""

import dataclasses
from typing import TYPE_CHECKING

from tsne_init._descent.result import TSNEResult
from tsne_init._plot import scatter
from tsne_init._util.inputs import Data

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """The result of `compare_inits`. It prints as a table.

    Attributes:
      results: The `TSNEResult` of each initialization.
      scores: The "kl_divergence", "neighbor_preservation", "distance_correlation" and "tearing" of
        each initialization.
      labels: The classes or values that `plot` colors by.
    """

    results: dict[str, TSNEResult]
    scores: dict[str, dict[str, float]]
    labels: Data | None

    def __repr__(self) -> str:
        width = max(len("init"), *map(len, self.scores))
        lines = [f"{'init':{width}}      KL  neighbor preservation  distance correlation  tearing"]
        for name, scores in self.scores.items():
            row = "{:{}}  {:6.3f}  {:21.4f}  {:20.3f}  {:7.3f}"
            lines.append(row.format(name, width, *scores.values()))
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Returns a Matplotlib figure with a panel for each initialization."""
        titles = [
            f"{name}\nneighbor preservation {scores['neighbor_preservation']:.3f}\n"
            f"distance correlation {scores['distance_correlation']:.2f}"
            for name, scores in self.scores.items()
        ]
        embeddings = [result.embedding for result in self.results.values()]
        return scatter.plot_panels(titles, embeddings, self.labels, None)
