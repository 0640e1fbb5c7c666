"""Optimizer aliases: complete optimizers, each a chain of public transformations."""

from typing import Any

import optax

from tonga_optax import _validation
from tonga_optax._layout import BlockAxes
from tonga_optax._transforms.batch import scale_by_batch_tonga
from tonga_optax._transforms.gating import precondition_momentum
from tonga_optax._transforms.scaling import (
    scale_by_running_norm,
    scale_by_side_rms,
    scale_by_unit_rms,
)
from tonga_optax._transforms.tied import scale_by_tied_tonga
from tonga_optax._transforms.tonga import shrink_by_tonga

UPDATE_RMS = 0.5  # in units of the learning rate


def tied_tonga(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    momentum: float = 0.95,
    mu_dtype: Any = None,
    rank: int | None = None,
    refresh_every: int | None = None,
    decay: float = 0.7,
    relative_damping: float = 1e-5,
    block_axes: BlockAxes = None,
) -> optax.GradientTransformationExtraArgs:
    """The recommended optimizer, a replacement for `optax.adamw` built on `scale_by_tied_tonga`.

    It normalizes the gradient by a factored second moment, and whitens its momentum. A matrix's
    update then has an RMS of half the learning rate, or more while successive gradients are
    correlated, whatever the loss's scale. Vectors, rarely updated rows and matrices with
    heavy-tailed gradients are updated as by Adam.

    Args:
      learning_rate: A number or a schedule. Start with 3e-3, a warmup and a decay.
      weight_decay: Decoupled, and multiplied by the learning rate, as in `optax.adamw`.
      mask: Which leaves are decayed, as in `optax.adamw`.
      momentum: Decay rate of the moving average of the gradients, in [0, 1). It warms up from at
        most 0.875, and reaches 0.95 at step 600.
      mu_dtype: Storage dtype of the momentum; None for at least float32.
      rank: Number of eigenpairs of each of a matrix's two covariances; None for 64.
      refresh_every: Number of steps between updates of the eigenpairs; None for 1. Use
        `rank=16, refresh_every=4` if the model's forward and backward passes are cheap.
      decay: Decay rate per step of the covariances, in (0, 1].
      relative_damping: Added to each eigenvalue, as a fraction of the mean eigenvalue.
      block_axes: The axes that index a leaf's units: an int, a tuple, or a function from the
        parameters to a pytree of those. None infers them from each leaf's shape and name.

    Returns:
      An `optax.chain` of public transformations.

    Example:
      >>> import jax, jax.numpy as jnp, optax, tonga_optax
      >>> optimizer, params = tonga_optax.tied_tonga(0.1), {"w": jnp.ones((8, 4))}
      >>> updates, state = jax.jit(optimizer.update)(params, optimizer.init(params), params)
      >>> print(f"{optax.apply_updates(params, updates)['w'].mean():.2f}")
      0.95
    """
    whiten = scale_by_tied_tonga(
        rank=64 if rank is None else rank,
        refresh_every=1 if refresh_every is None else refresh_every,
        decay=decay,
        relative_damping=relative_damping,
        remainder=0.3,
        power=0.55,
        bypass=0.3,
        block_axes=block_axes,
    )
    return _build_optimizer(
        whiten, learning_rate, weight_decay, mask, momentum, mu_dtype, block_axes
    )


def tonga(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    momentum: float = 0.95,
    mu_dtype: Any = None,
    rank: int | None = None,
    refresh_every: int | None = None,
    decay: float = 0.97,
    relative_damping: float = 0.7,
    block_axes: BlockAxes = None,
) -> optax.GradientTransformationExtraArgs:
    """The paper's per-unit preconditioner, with the momentum and scaling of `tied_tonga`.

    Args:
      learning_rate: A number or a schedule. Start with 3e-3, a warmup and a decay.
      weight_decay: Decoupled, and multiplied by the learning rate, as in `optax.adamw`.
      mask: Which leaves are decayed, as in `optax.adamw`.
      momentum: Decay rate of the moving average of the gradients, as for `tied_tonga`.
      mu_dtype: Storage dtype of the momentum; None for at least float32.
      rank: k, the number of eigenvectors of each unit; None for 4.
      refresh_every: b, the number of steps between truncations to rank k; None for 4. The state
        holds k + b + 1 copies of the parameters.
      decay: Decay rate per step of the covariances, in (0, 1].
      relative_damping: Added to each eigenvalue, as a fraction of the unit's mean stored one.
      block_axes: The axes that index a leaf's units, as for `tied_tonga`.

    Returns:
      The chain of `tied_tonga`, with `shrink_by_tonga` as its preconditioner.

    Example:
      >>> import jax, jax.numpy as jnp, optax, tonga_optax
      >>> optimizer, params = tonga_optax.tonga(0.1), {"w": jnp.ones((8, 4))}
      >>> updates, state = jax.jit(optimizer.update)(params, optimizer.init(params), params)
      >>> print(f"{optax.apply_updates(params, updates)['w'].mean():.2f}")
      0.95
    """
    shrink = shrink_by_tonga(
        rank=rank,
        refresh_every=refresh_every,
        decay=decay,
        relative_damping=relative_damping,
        block_axes=block_axes,
    )
    return _build_optimizer(
        shrink, learning_rate, weight_decay, mask, momentum, mu_dtype, block_axes
    )


def batch_tonga(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    momentum: float = 0.9,
    damping: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """A damped Gauss-Newton optimizer for least-squares problems that need many digits.

    Its update takes the residual function and a batch, or one gradient for each example. See
    `scale_by_batch_tonga`.

    Args:
      learning_rate: A number or a schedule. Use 1 on a fixed batch. If the batch changes between
        steps, start with 0.5 and a decay to zero.
      momentum: Fraction of the last direction that is kept in the directions that the batch does
        not determine, in [0, 1).
      damping: A fixed λ; None adapts it.

    Returns:
      An `optax.chain` of public transformations.

    Example:
      >>> import jax, jax.numpy as jnp, tonga_optax
      >>> params, x, optimizer = jnp.zeros(2), jnp.linspace(0, 1, 8), tonga_optax.batch_tonga()
      >>> residual_fn = lambda params, x: params[0] + params[1] * x - (1 + 2 * x)
      >>> def take_step(_, carry):
      ...     params, state = carry
      ...     grads = jax.grad(lambda params: jnp.sum(residual_fn(params, x) ** 2))(params)
      ...     updates, state = optimizer.update(
      ...         grads, state, params, residual_fn=residual_fn, batch=x
      ...     )
      ...     return params + updates, state
      >>> params, state = jax.lax.fori_loop(0, 10, take_step, (params, optimizer.init(params)))
      >>> params.round(3).tolist()
      [1.0, 2.0]
    """
    _validation.check_non_negative_or_schedule("learning_rate", learning_rate)
    return optax.chain(
        scale_by_batch_tonga(damping=damping, momentum=momentum, step_size=learning_rate),
        optax.scale_by_learning_rate(learning_rate),
    )


def _build_optimizer(
    preconditioner: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    momentum: float,
    mu_dtype: Any,
    block_axes: BlockAxes,
) -> optax.GradientTransformationExtraArgs:
    _validation.check_non_negative_or_schedule("learning_rate", learning_rate)
    _validation.check_non_negative_or_schedule("weight_decay", weight_decay)
    inner = optax.chain(preconditioner, scale_by_unit_rms(UPDATE_RMS, block_axes=block_axes))
    return optax.chain(
        scale_by_running_norm(),
        scale_by_side_rms(block_axes=block_axes),
        precondition_momentum(inner, momentum=momentum, mu_dtype=mu_dtype, block_axes=block_axes),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
