"""TONGA, the online low-rank natural gradient, as Optax transformations."""

from tonga_optax import diagnostics
from tonga_optax._alias import batch_tonga, tied_tonga, tonga
from tonga_optax._sharding import state_shardings
from tonga_optax._transforms.batch import BatchTongaState, scale_by_batch_tonga
from tonga_optax._transforms.biases import join_biases
from tonga_optax._transforms.gating import MomentumState, precondition_momentum
from tonga_optax._transforms.scaling import (
    RunningNormState,
    SideRmsState,
    scale_by_running_norm,
    scale_by_side_rms,
    scale_by_unit_rms,
)
from tonga_optax._transforms.tied import TiedTongaState, scale_by_tied_tonga
from tonga_optax._transforms.tonga import TongaState, scale_by_tonga, shrink_by_tonga
from tonga_optax._upgrade import upgrade_state

__all__ = [
    "BatchTongaState",
    "MomentumState",
    "RunningNormState",
    "SideRmsState",
    "TiedTongaState",
    "TongaState",
    "batch_tonga",
    "diagnostics",
    "join_biases",
    "precondition_momentum",
    "scale_by_batch_tonga",
    "scale_by_running_norm",
    "scale_by_side_rms",
    "scale_by_tied_tonga",
    "scale_by_tonga",
    "scale_by_unit_rms",
    "shrink_by_tonga",
    "state_shardings",
    "tied_tonga",
    "tonga",
    "upgrade_state",
]
