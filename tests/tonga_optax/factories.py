"""The optimizers that the shared tests are parametrized over."""

import functools

import pytest

from tonga_optax import scale_by_tied_tonga, scale_by_tonga, tied_tonga, tonga

LEARNING_RATE = 0.01
ALIASES = {
    "tonga": functools.partial(tonga, LEARNING_RATE),
    "tied_tonga": functools.partial(tied_tonga, LEARNING_RATE),
}
FACTORIES = ALIASES | {
    "scale_by_tonga": functools.partial(scale_by_tonga),
    "with_momentum": functools.partial(scale_by_tonga, momentum=0.9, refresh_every=5),
    "scale_by_tied_tonga": functools.partial(scale_by_tied_tonga),
}
SHAPE = (24, 6)

parametrize_all = pytest.mark.parametrize("name", FACTORIES)
parametrize_aliases = pytest.mark.parametrize("name", ALIASES)
