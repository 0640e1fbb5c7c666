"""The similarity kernel of the embedding.

For two points at distance d, the base is u = 1 / (1 + d² / width), the similarity is w = u^power,
and their probability is q = w / Z, where the normalization Z is the sum of w over all pairs.
"""

from typing import NamedTuple

from tsne_init._util import inputs, tracing
from tsne_init._util.inputs import Array


class Kernel(NamedTuple):
    """The kernel's parameters. They are static under `jit`, so `power=1` compiles no `pow`."""

    width: float = 1.0
    power: float = 1.0

    @classmethod
    def from_options(cls, dof: float, alpha: float | None) -> "Kernel":
        """Returns Student's t with `dof` degrees of freedom, or that of Kobak et al. (2019)."""
        inputs.check_positive("dof", dof)
        if alpha is None:
            return cls(float(dof), (float(dof) + 1) / 2)
        inputs.check_positive("alpha", alpha)
        if dof != 1:
            raise ValueError(f"set only one of dof and alpha, got {dof=} and {alpha=}")
        return cls(float(alpha), float(alpha))

    @property
    def gradient_factor(self) -> float:
        """The constant in the gradient of the KL divergence; 4 for standard t-SNE."""
        return 4 * self.power / self.width

    def compute_base(self, squared_distances: Array) -> Array:
        """Returns u. A pair attracts with the force p u d, and repels with w u d / Z."""
        return self.width / (self.width + squared_distances)

    def compute_similarity(self, base: Array) -> Array:
        """Returns w from u."""
        return base if self.power == 1 else base**self.power

    def compute_energy(self, squared_distances: Array) -> Array:
        """Returns −log w."""
        xp = tracing.get_namespace(squared_distances)
        return self.power * xp.log1p(squared_distances / self.width)
