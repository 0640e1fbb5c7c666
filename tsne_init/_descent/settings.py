"""The options that a result records, and that a resumed run inherits."""

import dataclasses
from typing import Any, Literal

from jax.typing import ArrayLike

from tsne_init._forces.kernel import Kernel
from tsne_init._io import result_format

type Method = Literal["auto", "exact", "fft"]
METHODS = ("auto", "exact", "fft")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a descent, with their defaults resolved. See `tsne` for their meaning."""

    learning_rate: ArrayLike | str
    early_exaggeration: ArrayLike
    exaggeration_iter: ArrayLike
    late_exaggeration: ArrayLike
    dof: float
    method: Method
    has_custom_optimizer: bool
    alpha: float | None = None
    is_preoptimized: ArrayLike = False  # whether the initialization had its clusters in position

    @property
    def kernel(self) -> Kernel:
        return Kernel.from_options(self.dof, self.alpha)

    def __getstate__(self) -> dict[str, Any]:
        return result_format.encode_fields(self, result_format.SETTINGS_KEYS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(result_format.decode_fields(state, result_format.SETTINGS_KEYS))
