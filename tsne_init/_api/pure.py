"""The loss and the descent as pure JAX functions."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent import convergence, loop, plan
from tsne_init._descent.settings import Method
from tsne_init._descent.state import DescentState
from tsne_init._forces import edges, normalization
from tsne_init._forces.kernel import Kernel
from tsne_init._run import warm_start
from tsne_init._run.options import Options, resolve_options

MAX_TRACED_GRIDS = 2  # under `jit`, every grid is compiled whether or not it is needed


def kl_divergence(
    p: Affinities,
    y: ArrayLike,
    *,
    dof: float = 1.0,
    alpha: float | None = None,
    method: Method = "auto",
) -> jax.Array:
    """Returns KL(P ‖ Q) of an embedding. It is differentiable in `y`, so it can train a network.

    Args:
      p: The affinity matrix P, from `affinities`.
      y: The embedding (n_samples, n_components), which defines Q.
      dof: As for `tsne`.
      alpha: As for `tsne`.
      method: How Q is normalized: "exact" over all pairs, or "fft" on a grid. "auto" is exact for
        a dense P, for more than 3 components, and for up to 10,000 samples.

    Returns:
      A scalar.

    Example:
      >>> import jax, tsne_init
      >>> x = jax.random.normal(jax.random.key(0), (60, 5))
      >>> p = tsne_init.affinities(x, 10)
      >>> jax.grad(lambda w: tsne_init.kl_divergence(p, x @ w))(jax.numpy.eye(5, 2)).shape
      (5, 2)
    """
    y, options = _as_embedding(p, y, "y"), Options(dof=dof, alpha=alpha, method=method)
    grid_sizes = plan.choose_loss_grid_sizes(p.n, y.shape[1], method, is_dense=p.is_dense)
    return _compute_kl(p, y.T, options.kernel, grid_sizes[:MAX_TRACED_GRIDS])


def minimize_kl(
    p: Affinities,
    y0: ArrayLike,
    *,
    max_iter: ArrayLike | None = None,
    learning_rate: ArrayLike | str = "auto",
    early_exaggeration: ArrayLike | None = None,
    exaggeration_iter: ArrayLike | None = None,
    late_exaggeration: ArrayLike = 1.0,
    dof: float = 1.0,
    alpha: float | None = None,
    method: Method = "auto",
    optimizer: optax.GradientTransformation | None = None,
) -> jax.Array:
    """The descent of `descend` as a pure function, for `jax.jit` and `jax.vmap`.

    It stays on the device. Therefore it does not prune P, check for divergence, or coarsen P to
    repair an initialization: above 3,000 samples, start from `init.multilevel`. The arguments up
    to `late_exaggeration` may be traced.

    Args:
      p: The affinity matrix P, from `affinities`.
      y0: The initialization (n_samples, n_components).
      max_iter: As for `tsne`.
      learning_rate: As for `tsne`.
      early_exaggeration: As for `tsne`.
      exaggeration_iter: As for `tsne`.
      late_exaggeration: As for `tsne`.
      dof: As for `tsne`.
      alpha: As for `tsne`.
      method: "exact" for all pairs, "fft" for a repulsion interpolated on a grid, or "auto".
      optimizer: As for `tsne`.

    Returns:
      The embedding (n_samples, n_components).

    Example:
      >>> import jax, tsne_init
      >>> p = tsne_init.affinities(jax.random.normal(jax.random.key(0), (60, 5)), 10)
      >>> initializations = 1e-4 * jax.random.normal(jax.random.key(1), (3, 60, 2))
      >>> jax.vmap(lambda y0: tsne_init.minimize_kl(p, y0))(initializations).shape
      (3, 60, 2)
    """
    y0, p = _as_embedding(p, y0, "y0"), dataclasses.replace(p, recall=None)
    options = Options(
        n_components=y0.shape[1],
        max_iter=max_iter,
        learning_rate=learning_rate,
        early_exaggeration=early_exaggeration,
        exaggeration_iter=exaggeration_iter,
        late_exaggeration=late_exaggeration,
        dof=dof,
        alpha=alpha,
        method=method,
        optimizer=optimizer,
    )
    resolved = resolve_options(options, p, is_preoptimized=warm_start.is_preoptimized(p, y0))
    grid_sizes = resolved.plan.grids[:MAX_TRACED_GRIDS]
    static = loop.StaticArguments(
        options.kernel, optimizer, grid_sizes, resolved.plan.reuses_repulsion
    )
    arguments = loop.TracedArguments(p, resolved.schedule, p.n, np.ones(p.n, bool))
    carry = loop.LoopCarry.create(DescentState.create(y0, optimizer), 0)
    advance = _advance_until_converged if resolved.stops_when_converged else _advance
    return advance(arguments, carry, jnp.asarray(resolved.max_iter, jnp.int32), static).state.y.T


_advance = jax.jit(loop.advance, static_argnums=3)
_advance_until_converged = jax.jit(convergence.advance_until_converged, static_argnums=3)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _compute_kl(
    p: Affinities, y: jax.Array, kernel: Kernel, grid_sizes: tuple[int, ...]
) -> jax.Array:
    z = normalization.compute_normalization(y, kernel, grid_sizes)
    return edges.compute_kl(p, y, z, kernel)


def _as_embedding(p: Affinities, y: ArrayLike, name: str) -> jax.Array:
    y = jnp.asarray(y)
    if y.ndim != 2 or len(y) != p.n:
        raise ValueError(f"{name} must have shape ({p.n}, n_components), got {y.shape}")
    return y.astype(jnp.promote_types(y.dtype, jnp.float32))
