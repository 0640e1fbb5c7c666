"""Selects the algorithms of a run. Every threshold on the number of samples is in this module."""

import dataclasses
from typing import Literal

import jax
from jax.sharding import Mesh

from tsne_init._search.space import MetricSpace

type Search = Literal["given", "exact", "cells", "devices"]
type SizeTable[T] = dict[int | None, T]  # from the largest n_samples, or None for any, to a value

# The approximate search needs this many samples for each neighbor, counting at least 90 neighbors.
MIN_SAMPLES_PER_NEIGHBOR = 36
# Below this n_samples × n_features the exact search is as fast. Selecting the nearest costs as
# much as `SELECTION_COST` more features.
MAX_EXACT_SEARCH_COST, SELECTION_COST = 900_000, 35
AUXILIARY_DEVICE_MIN_SAMPLES = 30_000
# By n_components. Above, the grid is faster.
ALL_PAIRS_MAX_SAMPLES = {1: 1_650, 2: 2_700, 3: 20_000}
ALL_PAIRS_LIMIT = 30_000
EXACT_LOSS_MAX_SAMPLES = 10_000
MULTILEVEL_THRESHOLD = 500  # above, `init.auto` is `init.multilevel`
COARSENING_THRESHOLD = 3_000  # up to here, exaggeration alone contracts each cluster
REPULSION_REUSE_THRESHOLD = 500  # up to here, a stale repulsion makes the descent oscillate
KEPT_MASS: SizeTable[float] = {1_200: 1.0, 30_000: 0.97, None: 0.92}
# Low-dimensional data has fewer heavy edges, and needs the light ones to bridge sampling gaps.
LOW_DIMENSIONAL_KEPT_MASS: SizeTable[float] = {1_200: 1.0, 12_000: 0.995, None: 0.99}
# By n_components: the first grid, then those that are compiled if the embedding outgrows it.
GRID_SIZES: dict[int, SizeTable[tuple[int, ...]]] = {
    1: {None: (256, 1024, 2048)},
    2: {
        1_000: (80, 232, 464),
        4_500: (160, 320, 640),
        12_000: (184, 368, 736),
        33_000: (208, 416, 832),
        200_000: (232, 464, 928),
        None: (288, 576, 1152),
    },
    3: {1_000: (32, 72, 120), None: (72, 120)},
}
MAX_SCALE_GROWTH_SAMPLES = 25_000  # beyond, standard t-SNE ends at about the same size
# An embedding with a larger RMS coordinate tends to outgrow its first grid.
MAX_TARGET_SCALE: SizeTable[float] = {33_000: 46.0, None: 51.0}
# For `ScheduleDefaults.late_phase_offset`, with pre-optimized high-dimensional data.
LATE_PHASE_OFFSETS: SizeTable[int] = {COARSENING_THRESHOLD: 0, 30_000: 50, None: 90}
SHORT_EXAGGERATION_ITER = 60
EXAGGERATION_ITER: SizeTable[int] = {COARSENING_THRESHOLD: SHORT_EXAGGERATION_ITER, None: 250}
# Samples are padded to one of these times a power of 10. Round numbers lie well inside a bucket.
PADDING_BUCKETS = (1.1, 1.35, 1.65, 2.15, 2.7, 3.3, 4.3, 5.4, 6.5, 7.5, 8.7)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The algorithms that a run used.

    Attributes:
      search: The neighbor search: "exact" on the host; "cells", an approximate inverted-file
        search on the host; "devices"; or "given", if the neighbors or P were passed in.
      grids: The nodes along half an axis of each grid that the repulsion may use. Empty if it is
        summed over all pairs.
      kept_mass: The fraction of P's sum that remains after its lightest edges are pruned.
      renumbers: Whether samples are permuted, so that neighbors are close in memory.
      reuses_repulsion: Whether the default schedule uses each repulsion for two steps.
      coarsens: Whether the default schedule first optimizes an unconverged initialization on a
        coarsened P.
      rows: The number of samples after padding. Runs with equal `rows` share a compilation.
      on_cpu: Whether the descent runs on the CPU.
    """

    search: Search
    grids: tuple[int, ...]
    kept_mass: float
    renumbers: bool
    reuses_repulsion: bool
    coarsens: bool
    rows: int
    on_cpu: bool

    @property
    def repulsion(self) -> Literal["grid", "pairs"]:
        """How the repulsion is summed."""
        return "grid" if self.grids else "pairs"


def choose_search(
    space: MetricSpace, k: int, mesh: Mesh | None, *, is_auxiliary: bool = False
) -> Search:
    """An auxiliary search, for scores or for new samples, stays on the host if it is small."""
    if not space.is_fast or space.is_sparse:
        return "exact"
    n_samples, n_features = space.points.shape
    may_compile = not is_auxiliary or n_samples >= AUXILIARY_DEVICE_MIN_SAMPLES
    if may_compile and (mesh is not None or jax.default_backend() != "cpu"):
        return "devices"
    has_enough_samples = n_samples >= MIN_SAMPLES_PER_NEIGHBOR * max(k, 90)
    is_exact_slow = n_samples * (n_features + SELECTION_COST) > MAX_EXACT_SEARCH_COST
    return "cells" if has_enough_samples and is_exact_slow else "exact"


def choose_grid_sizes(
    n_samples: int, n_components: int, method: str, *, is_dense: bool
) -> tuple[int, ...]:
    """Returns the grids for the repulsion, or none for all pairs. Raises if neither is feasible."""
    if n_components not in GRID_SIZES:
        if method == "fft":
            raise ValueError(f'method="fft" requires n_components <= 3, got {n_components=}')
        if n_samples > ALL_PAIRS_LIMIT:
            raise ValueError(
                f"n_components > 3 requires n_samples <= {ALL_PAIRS_LIMIT}, got {n_components=} "
                f"and {n_samples=}. Use up to 3 dimensions, or subsample the data"
            )
        return ()
    if method == "exact" or (method == "auto" and is_dense):
        if n_samples > ALL_PAIRS_LIMIT:
            raise ValueError(
                f'method="exact" or a dense P requires n_samples <= {ALL_PAIRS_LIMIT}, got '
                f'{n_samples=}. Use method="fft"'
            )
        return ()
    uses_grid = method == "fft" or n_samples > ALL_PAIRS_MAX_SAMPLES[n_components]
    return look_up_size(GRID_SIZES[n_components], n_samples) if uses_grid else ()


def choose_loss_grid_sizes(
    n_samples: int, n_components: int, method: str, *, is_dense: bool
) -> tuple[int, ...]:
    """As `choose_grid_sizes`, for one evaluation, which can afford all pairs of more samples."""
    is_small = is_dense or n_samples <= EXACT_LOSS_MAX_SAMPLES
    if method == "exact" or (method == "auto" and is_small):
        return ()
    return choose_grid_sizes(n_samples, n_components, method, is_dense=False)


def compute_padded_size(n_samples: int) -> int:
    sizes = (round(bucket * 10**power) for power in range(1, 12) for bucket in PADDING_BUCKETS)
    return n_samples if n_samples < 10 else next(size for size in sizes if size >= n_samples)


def look_up_size[T](table: SizeTable[T], n_samples: int) -> T:
    return next(value for limit, value in table.items() if limit is None or n_samples <= limit)
