"""Tied TONGA, an extension of the paper: the units of a layer share one covariance."""

from typing import Any, NamedTuple

import jax
import optax

from tonga_optax import _dtypes, _layout, _tree, _validation, _xla
from tonga_optax._layout import Axes, BlockAxes, Layout
from tonga_optax._leaf import spectrum
from tonga_optax._leaf.spectrum import Factors, Spectrum, WhiteningOptions
from tonga_optax._transforms.trace import init_trace, update_trace
from tonga_optax._tree import ArraySpec, Tree

MIN_BASIS_CAPACITY = 4096  # elements that a basis may have even if its leaf has fewer


class TiedTongaState(NamedTuple):
    """State of `scale_by_tied_tonga`.

    A leaf's axes fall into three groups: `stack` indexes stacked layers, `blocks` a layer's units,
    and `entries` a unit's incoming weights. A covariance C is stored as its eigenvectors `basis`,
    the eigenvalues `shares` (*stack, rank) of C / trace(C), and `root_trace` (*stack,), which is
    √trace(C). Each of the three is a pytree like the parameters, with placeholders for vectors.

    Attributes:
      count: Number of steps taken, saturating.
      phase: Number of steps taken, modulo `refresh_every`.
      entries: The covariance that the blocks share, with a basis (*stack, rank, *entries).
      blocks: The covariance across the blocks, with a basis (*stack, rank, *blocks).
      momentum: Like the parameters; None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    phase: jax.Array
    entries: Spectrum
    blocks: Spectrum
    momentum: Tree


class _Hyperparameters(NamedTuple):
    is_refresh_step: jax.Array | None  # None if every step is one, which needs no branch
    decay: Any
    whitening: WhiteningOptions


def scale_by_tied_tonga(
    *,
    rank: int | None = None,
    refresh_every: int | None = None,
    decay: float = 0.85,
    relative_damping: float = 0.1,
    remainder: float | None = None,
    power: float = 0.5,
    bypass: float | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
    block_axes: BlockAxes = None,
) -> optax.GradientTransformation:
    """Whitens each layer's gradient with two low-rank Kronecker factors. Not in the paper.

    A block is one unit's incoming weights, which are its entries. For a gradient G (entries,
    blocks), the output is E^(−p) G B^(−p), where E is the covariance that the blocks share and B
    the covariance across blocks. Each stores k eigenpairs and one eigenvalue for all other
    directions. It is scaled to leave those unchanged, so the output has the gradient's units and
    sign. Vectors and scalars pass through.

    At a refresh, each factor accumulates the gradient, whitened by the other factor, with one
    subspace iteration. That happens every b steps, and at each of the first 2 b.

    Args:
      rank: k, the number of eigenpairs of each factor; None for 16. It is reduced for a thin
        leaf, so that no basis is larger than the leaf.
      refresh_every: b, the number of steps between refreshes; None for 4.
      decay: Decay rate per step of the covariances, in (0, 1].
      relative_damping: Added to each eigenvalue, as a fraction of the mean eigenvalue.
      remainder: Eigenvalue of the other directions, as a fraction of the smallest of the k. None
        uses their mean, which suits a `decay` near 1; otherwise most of them are zero.
      power: p. 0.5 whitens, and a larger value favors the directions of low variance.
      bypass: If given, the unwhitened matrix is added to the output, with a norm of `bypass` times
        the output's RMS singular value. With a small `relative_damping`, whitening alone can
        suppress the dominant direction so much that it converges last.
      momentum: If given, the gradients' momentum (`optax.trace`) is whitened instead.
      nesterov: Whether to use Nesterov momentum.
      block_axes: The axes that index blocks: an int, a tuple, or a function from the parameters
        to a pytree of those. None infers them from each leaf's shape and name, and gives stacked
        layers separate covariances.

    Returns:
      A transformation whose state is a `TiedTongaState`.

    Example:
      >>> import jax.numpy as jnp, optax, tonga_optax
      >>> optimizer = optax.chain(tonga_optax.scale_by_tied_tonga(), optax.sgd(0.1))
      >>> gradient = jnp.ones((64, 32))
      >>> updates, state = optimizer.update(gradient, optimizer.init(gradient))
      >>> bool(jnp.vdot(updates, gradient) < 0)
      True
    """
    rank = _validation.resolve_size("rank", rank, 16)
    period = _validation.resolve_size("refresh_every", refresh_every, 4)
    _validation.check_decay(decay)
    _validation.check_non_negative("relative_damping", relative_damping)
    _validation.check_non_negative("remainder", remainder, optional=True)
    _validation.check_non_negative("power", power)
    _validation.check_non_negative("bypass", bypass, optional=True)
    _validation.check_momentum(momentum, optional=True)
    whitening = WhiteningOptions(relative_damping, remainder, power, bypass)

    def make_specs(layout: Layout) -> Factors:
        return Factors(
            entries=_make_spectrum_specs(layout, layout.entries, layout.blocks, rank),
            blocks=_make_spectrum_specs(layout, layout.blocks, layout.entries, rank),
        )

    def init_fn(params: optax.Params) -> TiedTongaState:
        factors = _tree.init_state(params, _layout.resolve_layouts(params, block_axes), make_specs)
        count, phase = _tree.make_counter(), _tree.make_counter()
        trace = init_trace(params, momentum)
        return TiedTongaState(count, phase, factors.entries, factors.blocks, trace)

    def update_fn(updates: optax.Updates, state: Any, params: Any = None) -> Any:
        direction, trace = update_trace(updates, state.momentum, momentum, nesterov=nesterov)
        is_refresh_step = None if period == 1 else (state.phase == 0) | (state.count < 2 * period)
        direction, factors = _tree.map_leaves(
            _whiten_leaf,
            direction,
            Factors(state.entries, state.blocks),
            layouts=_layout.resolve_layouts(updates, block_axes),
            hyperparameters=_Hyperparameters(is_refresh_step, decay**period, whitening),
            matrices_only=True,
            batching=_xla.Batching.SEQUENTIAL,
            **({} if momentum is None else {"gradient": updates}),
        )
        count, phase = optax.safe_increment(state.count), (state.phase + 1) % period
        state = TiedTongaState(count, phase, factors.entries, factors.blocks, trace)
        return _dtypes.cast_tree_like(direction, updates), state

    return optax.GradientTransformation(init_fn, update_fn)


def _make_spectrum_specs(layout: Layout, axes: Axes, other_axes: Axes, rank: int) -> Spectrum:
    if not layout.is_matrix:
        return Spectrum(ArraySpec((1,), is_real=False), ArraySpec((1,)), ArraySpec())
    vector_size = max(layout.get_size(layout.stack + axes), 1)
    max_rank = max(layout.get_size(other_axes), MIN_BASIS_CAPACITY // vector_size)
    rank = min(rank, layout.get_size(axes), max_rank)
    return Spectrum(
        basis=ArraySpec((layout.stack, rank, axes), is_real=False),
        shares=ArraySpec((layout.stack, rank)),
        root_trace=ArraySpec((layout.stack,)),
    )


def _whiten_leaf(
    direction: jax.Array,
    state: Factors,
    layout: Layout,
    hyperparameters: _Hyperparameters,
    *,
    gradient: jax.Array | None = None,
) -> tuple[jax.Array, Factors]:
    """Updates the factors with `gradient`, by default `direction`, and whitens `direction`."""
    is_refresh_step, decay, options = hyperparameters

    def whiten_matrix(arguments: Any) -> tuple[jax.Array, Factors]:
        (matrix, sample), factors = arguments
        sample = matrix if sample is None else sample

        def refresh_factors(factors: Factors) -> Factors:
            return spectrum.update_factors(factors, sample, decay, options)

        if is_refresh_step is None:
            factors = refresh_factors(factors)
        else:
            factors = jax.lax.cond(is_refresh_step, refresh_factors, lambda f: f, factors)
        return spectrum.whiten_matrix(factors, matrix, options), factors

    def flatten_axes(factor: Spectrum) -> Spectrum:
        eigenvalues = factor.shares.reshape(layout.get_size(layout.stack), -1)
        basis = factor.basis.reshape(*eigenvalues.shape, -1)
        return Spectrum(basis, eigenvalues, factor.root_trace.ravel())

    matrices = jax.tree.map(layout.to_matrices, (direction, gradient))
    factors = Factors(*map(flatten_axes, state))
    whitened, factors = _xla.map_leading_axis(whiten_matrix)((matrices, factors))
    state = jax.tree.map(lambda new, old: new.reshape(old.shape), factors, state)
    return layout.from_matrices(whitened), state
