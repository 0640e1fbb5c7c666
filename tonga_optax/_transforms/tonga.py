"""TONGA as in the paper: one low-rank covariance for each block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tonga_optax import _dtypes, _layout, _tree, _validation, _xla
from tonga_optax._layout import BlockAxes, Layout
from tonga_optax._leaf import covariance
from tonga_optax._leaf.covariance import Covariance
from tonga_optax._leaf.linalg import safe_sqrt
from tonga_optax._transforms.trace import init_trace, update_trace
from tonga_optax._tree import ArraySpec, Tree

# (covariance, vector, index of the newest column, √λ) -> the preconditioned vector
type PreconditionFn = Callable[[Covariance, jax.Array, jax.Array, jax.Array], jax.Array]


class TongaState(NamedTuple):
    """State of `scale_by_tonga`. All fields but the counters are pytrees like the parameters.

    For a leaf, `blocks` are the lengths of its block axes and `entries` those of its other axes.
    `columns` is `rank + refresh_every`: the eigenvectors, followed by the recent gradients.

    Attributes:
      count: Number of steps taken, saturating. A damping schedule reads it.
      phase: Number of steps since the last refresh.
      basis: (*blocks, columns, *entries), with each column normalized to avoid overflow.
      gram: (columns, columns, *blocks), the inner products of the columns of `basis`.
      scales: (columns, *blocks), the scale of each column; zero for an unfilled one.
      momentum: Shaped like the leaf; None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    phase: jax.Array
    basis: Tree
    gram: Tree
    scales: Tree
    momentum: Tree


def scale_by_tonga(
    *,
    rank: int | None = None,
    refresh_every: int | None = None,
    decay: float = 0.995,
    damping: optax.ScalarOrSchedule = 1.0,
    relative_damping: float = 0.0,
    momentum: float | None = None,
    nesterov: bool = False,
    block_axes: BlockAxes = None,
) -> optax.GradientTransformation:
    """Computes the online natural gradient of Le Roux, Manzagol and Bengio (NIPS 2007).

    For each block of parameters, from C = 0, step t = 1, 2, ... turns the gradient g into v::

        C ← γ C + g gᵀ
        v = (C + λ I)⁻¹ g
        C ← its best rank-k approximation, if t is a multiple of b

    C is never formed: the state holds k + b copies of the parameters. v is not negated.

    Args:
      rank: k, the number of eigenvectors of each block; None for the paper's 5.
      refresh_every: b, the number of steps between truncations; None for the paper's 50.
      decay: γ, the decay rate of C, in (0, 1].
      damping: λ, a number or a schedule. Tune it in powers of ten.
      relative_damping: Added to λ, as a fraction of a block's mean stored eigenvalue.
      momentum: If given, (C + λ I)⁻¹ is applied to the gradients' momentum (`optax.trace`).
      nesterov: Whether to use Nesterov momentum.
      block_axes: The axes that index blocks: an int, a tuple, or a function from the parameters
        to a pytree of those. `()` makes a leaf one block. None selects the last axis, and makes a
        vector or scalar one block.

    Returns:
      A transformation whose state is a `TongaState`.

    Example:
      >>> import jax.numpy as jnp, optax, tonga_optax
      >>> optimizer = optax.chain(tonga_optax.scale_by_tonga(), optax.scale(-1.0))
      >>> gradient = jnp.array([1.0, 1.0, 0.0]) * 2**0.5
      >>> updates, state = optimizer.update(gradient, optimizer.init(gradient))
      >>> print(f"{updates[0] / gradient[0]:.3f}")  # -1 / (‖g‖² + λ)
      -0.200
    """
    _validation.check_non_negative_or_schedule("damping", damping)
    _validation.check_momentum(momentum, optional=True)
    covariances = _BlockCovariances(
        rank=_validation.resolve_size("rank", rank, 5),
        period=_validation.resolve_size("refresh_every", refresh_every, 50),
        decay=decay,
        relative_damping=relative_damping,
        block_axes=block_axes,
        infer_layout=_layout.make_last_axis_layout,
        precondition=_precondition_gradient if momentum is None else covariance.precondition_vector,
    )

    def init_fn(params: optax.Params) -> TongaState:
        return covariances.init(params)._replace(momentum=init_trace(params, momentum))

    def update_fn(updates: optax.Updates, state: Any, params: Any = None) -> Any:
        direction, trace = update_trace(updates, state.momentum, momentum, nesterov=nesterov)
        step_damping = damping(state.count) if callable(damping) else damping
        direction, state = covariances.update(direction, updates, state, step_damping)
        return _dtypes.cast_tree_like(direction, updates), state._replace(momentum=trace)

    return optax.GradientTransformation(init_fn, update_fn)


def shrink_by_tonga(
    *,
    rank: int | None = None,
    refresh_every: int | None = None,
    decay: float = 0.97,
    relative_damping: float = 0.7,
    block_axes: BlockAxes = None,
) -> optax.GradientTransformationExtraArgs:
    """Shrinks an update u to λ (C + λ I)⁻¹ u, with the per-block C of `scale_by_tonga`.

    C accumulates the extra argument `gradients`, which `precondition_momentum` passes, and u if
    that is absent. Unlike that of `scale_by_tonga`, the output has the units of u.

    Args:
      rank: k, the number of eigenvectors of each block; None for 4.
      refresh_every: b, the number of steps between truncations to rank k; None for 4. The state
        holds k + b copies of the parameters.
      decay: Decay rate of C, in (0, 1].
      relative_damping: λ, as a fraction of a block's mean stored eigenvalue.
      block_axes: As for `scale_by_tied_tonga`.

    Returns:
      A transformation whose state is a `TongaState`.
    """
    covariances = _BlockCovariances(
        rank=_validation.resolve_size("rank", rank, 4),
        period=_validation.resolve_size("refresh_every", refresh_every, 4),
        decay=decay,
        relative_damping=relative_damping,
        block_axes=block_axes,
        infer_layout=_layout.infer_layout,
        precondition=covariance.shrink_vector,
    )

    def update_fn(
        updates: Tree, state: Any, params: Any = None, *, gradients: Tree = None, **_: Any
    ) -> Any:
        return covariances.update(updates, updates if gradients is None else gradients, state, 0.0)

    return optax.GradientTransformationExtraArgs(covariances.init, update_fn)


class _Hyperparameters(NamedTuple):
    column: jax.Array  # the index at which this step's gradient is stored
    is_refresh_step: jax.Array
    decay: Any
    damping: Any
    damping_per_trace: jax.Array


@dataclasses.dataclass(kw_only=True)
class _BlockCovariances:
    """The part that `scale_by_tonga` and `shrink_by_tonga` share."""

    rank: int
    period: int
    decay: float
    relative_damping: float
    block_axes: BlockAxes
    infer_layout: _layout.LayoutInferenceFn
    precondition: PreconditionFn

    def __post_init__(self) -> None:
        _validation.check_decay(self.decay)
        _validation.check_non_negative("relative_damping", self.relative_damping)

    def init(self, params: Tree) -> TongaState:
        column_count = self.rank + self.period

        def make_specs(layout: Layout) -> Covariance:
            return Covariance(
                basis=ArraySpec((layout.units, column_count, layout.entries), is_real=False),
                gram=ArraySpec((column_count, column_count, layout.units), is_real=False),
                scales=ArraySpec((column_count, layout.units)),
            )

        layouts = _layout.resolve_layouts(params, self.block_axes, self.infer_layout)
        cov = _tree.init_state(params, layouts, make_specs)
        count, phase = _tree.make_counter(), _tree.make_counter()
        return TongaState(count, phase, cov.basis, cov.gram, cov.scales, None)

    def update(
        self, direction: Tree, gradients: Tree, state: TongaState, damping: Any
    ) -> tuple[Tree, TongaState]:
        count, phase = optax.safe_increment(state.count), (state.phase + 1) % self.period
        column = self.rank + state.phase
        damping_per_trace = self.relative_damping / jnp.minimum(count, column + 1)
        direction, cov = _tree.map_leaves(
            _LeafUpdate(self.precondition, self.rank),
            direction,
            Covariance(state.basis, state.gram, state.scales),
            layouts=_layout.resolve_layouts(direction, self.block_axes, self.infer_layout),
            hyperparameters=_Hyperparameters(
                column, phase == 0, self.decay, damping, damping_per_trace
            ),
            batching=_xla.Batching.NONE,
            gradient=gradients,
        )
        return direction, TongaState(count, phase, cov.basis, cov.gram, cov.scales, None)


@dataclasses.dataclass(frozen=True)
class _LeafUpdate:
    """The paper's three lines for one leaf. Equal instances share a `jax.jit` cache entry."""

    precondition: PreconditionFn
    rank: int

    def __call__(
        self,
        direction: jax.Array,
        state: Covariance,
        layout: Layout,
        hyperparameters: _Hyperparameters,
        *,
        gradient: jax.Array,
    ) -> tuple[jax.Array, Covariance]:
        column, is_refresh_step, decay, damping, damping_per_trace = hyperparameters
        leading_axes = range(len(layout.units))
        direction, gradient = (
            jnp.moveaxis(array, layout.units, leading_axes) for array in (direction, gradient)
        )
        state = covariance.append_gradient(state, gradient, column, decay)
        root_damping = jnp.hypot(
            safe_sqrt(damping.astype(state.scales.dtype)),
            safe_sqrt(damping_per_trace) * covariance.compute_root_trace(state),
        )
        direction = self.precondition(state, direction, column, root_damping)
        truncate_rank = functools.partial(covariance.truncate_rank, rank=self.rank)
        state = _xla.update_in_place_if(is_refresh_step, truncate_rank, state, after=direction)
        return jnp.moveaxis(direction, leading_axes, layout.units), state


def _precondition_gradient(
    cov: Covariance, gradient: jax.Array, column: jax.Array, root_damping: jax.Array
) -> jax.Array:
    """Exploits that `gradient` is the newest column of `cov`, which saves a product."""
    return covariance.compute_natural_gradient(cov, column, root_damping)
