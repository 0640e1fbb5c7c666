"""The result of a run."""

import dataclasses
import os
from typing import Any

import numpy as np

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.plan import Plan
from tsne_init._descent.settings import Settings
from tsne_init._io import result_format


@dataclasses.dataclass(frozen=True, eq=False)
class TSNEResult:
    """An embedding, with everything that `descend` needs to resume its run.

    Attributes:
      embedding: (n_samples, n_components), float32, in the order of the input's rows.
      kl_divergence: KL(P ‖ Q), for the unpruned P and without exaggeration.
      n_iter: The number of iterations done.
      converged: Whether the stopping criterion held when it was last tested. False if `max_iter`,
        a callback or the limit of 2,000 iterations ended the run while it was still improving.
        None in a file that does not record it.
      kl_history: The KL divergence at each iteration where it was computed.
      restart_kls: The final KL divergence of each restart. This result has the lowest.
      affinities: The affinity matrix P.
      settings: The options of the descent, with their defaults resolved.
      source: The `metric`, `metric_params`, `perplexity` and `seed` of the run, where known. A file
        stores those that JSON can represent.
      plan: The algorithms that were used. None in a file of format 1.
      fixed: The mask (n_samples,) of the fixed samples, or None.
      frames: The embedding at each iteration that `record_every` selected.
    """

    embedding: np.ndarray = dataclasses.field(repr=False)
    kl_divergence: float
    n_iter: int
    kl_history: dict[int, float] = dataclasses.field(repr=False)
    restart_kls: tuple[float, ...] = dataclasses.field(repr=False)
    affinities: Affinities = dataclasses.field(repr=False)
    settings: Settings = dataclasses.field(repr=False)
    _state: list[np.ndarray] = dataclasses.field(repr=False)  # the optimizer's, then the repulsion
    source: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    plan: Plan | None = dataclasses.field(default=None, repr=False)
    fixed: np.ndarray | None = dataclasses.field(default=None, repr=False)
    frames: dict[int, np.ndarray] | None = dataclasses.field(default=None, repr=False)
    converged: bool | None = None
    # The latest `convergence.Measurement`, so that a resumed run stops at the same iteration.
    _measurement: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def recall(self) -> float | None:
        """The fraction of the true neighbors that the search found; None if they were given."""
        return None if self.affinities.recall is None else float(self.affinities.recall)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Lets a result be passed wherever its embedding can."""
        return np.array(self.embedding, dtype, copy=copy)

    def save(self, path: str | os.PathLike) -> None:
        """Writes a NumPy archive atomically: an interruption leaves an existing file intact.

        Args:
          path: The file. No suffix is added.
        """
        result_format.write_result(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "TSNEResult":
        """Reads a file that `save` wrote, in this or an earlier release. No pickle is involved.

        Args:
          path: The file.

        Returns:
          The result, ready for `descend`.
        """
        return result_format.read_result(path, cls, Settings, Plan)
