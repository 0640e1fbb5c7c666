"""The options of every entry point: validated once, and resolved by one function."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from tsne_init._affinity import dimension
from tsne_init._affinity.affinities import Affinities
from tsne_init._descent import convergence, plan, schedule
from tsne_init._descent.result import TSNEResult
from tsne_init._descent.settings import METHODS, Method, Settings
from tsne_init._forces.kernel import Kernel
from tsne_init._search.space import Metric
from tsne_init._util import devices, inputs, tracing
from tsne_init._util.inputs import Array, Data
from tsne_init.init import STARTS, InitFn

type Init = str | Data | TSNEResult | InitFn
type Callback = Callable[[TSNEResult], object]

CHECK_EVERY = 100
CUSTOM_MAX_ITER = 1000  # the default with a numeric learning rate or a custom optimizer
MIN_PADDED_KERNEL_POWER = 0.5  # under heavier tails, padding exerts a force at any distance


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options that `tsne` documents. Those that `minimize_kl` takes may be traced."""

    n_components: int = 2
    perplexity: float | Sequence[float] = 30.0
    init: Init = "auto"
    metric: Metric = "euclidean"
    metric_params: dict[str, Any] | None = None
    method: Method = "auto"
    learning_rate: ArrayLike | str = "auto"
    max_iter: ArrayLike | None = None
    early_exaggeration: ArrayLike | None = None
    exaggeration_iter: ArrayLike | None = None
    late_exaggeration: ArrayLike = 1.0
    dof: float = 1.0
    alpha: float | None = None
    restarts: int = 1
    optimizer: optax.GradientTransformation | None = None
    seed: int | jax.Array = 0
    callback: Callback | None = None
    check_every: int = CHECK_EVERY
    record_every: int | None = None
    mesh: Mesh | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        for name in ("n_components", "restarts", "check_every"):
            inputs.check_integer(name, getattr(self, name), 1)
        for name, minimum in (("max_iter", 0), ("exaggeration_iter", 0), ("record_every", 1)):
            if _is_concrete(value := getattr(self, name)):
                is_array = isinstance(value, jax.Array) and value.ndim == 0
                inputs.check_integer(name, value.item() if is_array else value, minimum)
        for name in ("early_exaggeration", "late_exaggeration"):
            if _is_concrete(value := getattr(self, name)):
                inputs.check_positive(name, value)
        inputs.check_choice("method", self.method, METHODS)
        if isinstance(self.init, str):
            inputs.check_choice("init", self.init, STARTS)
        if not _is_prng_key(self.seed):
            inputs.check_integer("seed", self.seed, 0)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be callable or None, got {self.callback!r}")
        Kernel.from_options(self.dof, self.alpha)
        self._check_optimizer()
        object.__setattr__(self, "mesh", devices.flatten_mesh(self.mesh))

    @property
    def kernel(self) -> Kernel:
        return Kernel.from_options(self.dof, self.alpha)

    @property
    def key(self) -> jax.Array:
        seed: Any = self.seed
        if _is_prng_key(seed):
            return seed
        # `jax.random.key` gives the same key, but compiles two programs.
        words = np.array([int(seed) >> 32 & 0xFFFFFFFF, int(seed) & 0xFFFFFFFF], np.uint32)
        return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")

    @property
    def uses_default_optimizer(self) -> bool:
        return isinstance(self.learning_rate, str) and self.optimizer is None

    def _check_optimizer(self) -> None:
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise TypeError(f"optimizer must be an Optax transformation, got {self.optimizer!r}")
        if isinstance(self.learning_rate, str):
            inputs.check_choice("learning_rate", self.learning_rate, ["auto"])
        elif self.optimizer is not None:
            raise ValueError(
                "set learning_rate or optimizer, not both: an optimizer has its own learning rate. "
                f"Got learning_rate={self.learning_rate!r}"
            )
        elif not tracing.is_traced(self.learning_rate):
            inputs.check_positive("learning_rate", self.learning_rate)


class ResolvedOptions(NamedTuple):
    """Everything that the descent needs to know of the options."""

    plan: plan.Plan
    settings: Settings
    schedule: schedule.Schedule
    max_iter: Array
    stops_when_converged: bool  # or else it runs for exactly `max_iter` iterations


def resolve_options(
    options: Options,
    p: Affinities,
    search: plan.Search = "given",
    *,
    is_preoptimized: Array = False,
    is_coarsened: bool = False,
    has_fixed: bool = False,
) -> ResolvedOptions:
    """Chooses the algorithms, and fills in every default.

    Args:
      options: The validated options.
      p: The affinities, whose size, format and intrinsic dimension matter.
      search: How their neighbors were found.
      is_preoptimized: Whether the initialization has its clusters in position already.
      is_coarsened: Whether an unconverged initialization was first optimized on a coarsened P.
      has_fixed: Whether some samples are fixed.
    """
    n_samples, mesh, has_custom_optimizer = p.n, options.mesh, options.optimizer is not None
    on_cpu = (jax.default_backend() if mesh is None else mesh.devices.flat[0].platform) == "cpu"
    may_approximate = not p.is_dense and options.method != "exact"
    is_low_dimensional = dimension.is_low_dimensional(p, options.n_components)
    kept_mass = 1.0
    if may_approximate and on_cpu and not tracing.is_traced(is_low_dimensional):
        table = plan.LOW_DIMENSIONAL_KEPT_MASS if is_low_dimensional else plan.KEPT_MASS
        kept_mass = plan.look_up_size(table, n_samples)
    # A custom optimizer may treat samples by their indices, so they are not padded or permuted.
    may_pad = not (p.is_dense or has_custom_optimizer)
    is_padded = may_pad and options.kernel.power >= MIN_PADDED_KERNEL_POWER
    resolved_plan = plan.Plan(
        search=search,
        grids=plan.choose_grid_sizes(
            n_samples, options.n_components, options.method, is_dense=p.is_dense
        ),
        kept_mass=kept_mass,
        renumbers=kept_mass < 1 and not has_custom_optimizer,
        reuses_repulsion=may_approximate and on_cpu and n_samples > plan.REPULSION_REUSE_THRESHOLD,
        coarsens=may_approximate and n_samples > plan.COARSENING_THRESHOLD,
        rows=plan.compute_padded_size(n_samples) if is_padded else n_samples,
        on_cpu=on_cpu,
    )
    defaults = schedule.get_defaults(n_samples, is_preoptimized, is_low_dimensional)
    if has_fixed:
        defaults = defaults._replace(target_scale=0.0)
    if is_coarsened:
        defaults = defaults._replace(exaggeration_iter=plan.SHORT_EXAGGERATION_ITER)
    settings = Settings(
        learning_rate=options.learning_rate,
        early_exaggeration=get_or_default(options.early_exaggeration, defaults.early_exaggeration),
        exaggeration_iter=get_or_default(options.exaggeration_iter, defaults.exaggeration_iter),
        late_exaggeration=options.late_exaggeration,
        dof=options.dof,
        alpha=options.alpha,
        method=options.method,
        has_custom_optimizer=has_custom_optimizer,
        is_preoptimized=is_preoptimized,
    )
    stops_when_converged = options.max_iter is None and options.uses_default_optimizer
    default_max_iter = (
        settings.exaggeration_iter + convergence.MAX_ITER
        if stops_when_converged
        else CUSTOM_MAX_ITER
    )
    return ResolvedOptions(
        resolved_plan,
        settings,
        schedule.make_schedule(settings, defaults, n_samples),
        get_or_default(options.max_iter, default_max_iter),
        stops_when_converged,
    )


def get_or_default[T](value: T | None, default: T) -> T:
    return default if value is None else value


def _is_concrete(value: object) -> bool:
    return value is not None and not tracing.is_traced(value)


def _is_prng_key(seed: object) -> bool:
    return inputs.is_prng_key(seed) or (isinstance(seed, jax.Array) and seed.shape == (2,))
