"""Inspects TONGA's covariances, and how well its approximations suit a model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tonga_optax import _layout
from tonga_optax._layout import BlockAxes
from tonga_optax._transforms.tied import TiedTongaState
from tonga_optax._transforms.tonga import TongaState
from tonga_optax._tree import Tree


class Eigenpairs(NamedTuple):
    """Eigenvalues (*blocks, m), in descending order, and eigenvectors (*blocks, m, *entries)."""

    values: np.ndarray
    vectors: np.ndarray


class ApproximationErrors(NamedTuple):
    """‖C − Ĉ‖²_F / ‖C‖²_F for each kind of approximation Ĉ."""

    diagonal: float
    blocks: float  # block diagonal, at full rank
    block_low_rank: np.ndarray  # (len(ranks),): each block truncated to that rank
    low_rank: np.ndarray  # (len(ranks),): the whole matrix truncated to that rank


def eigenpairs(state: Any) -> Tree:
    """Returns the eigenvalues and eigenvectors of each leaf's covariance, in float64.

    Per-unit TONGA gives each block m = min(entries, rank + refresh_every) orthonormal vectors;
    those beyond the rank of C have eigenvalue 0. Tied TONGA gives the covariance that the blocks
    share, with any axes of stacked layers instead of `blocks`.

    Args:
      state: Any optimizer state with one TONGA state inside.

    Returns:
      A pytree of `Eigenpairs` with the parameters' structure.
    """

    def is_tonga_state(node: Any) -> bool:
        return isinstance(node, TongaState | TiedTongaState)

    states = list(filter(is_tonga_state, jax.tree.leaves(state, is_leaf=is_tonga_state)))
    if len(states) != 1:
        raise ValueError(f"state must contain exactly one TONGA state, got {len(states)}")
    if isinstance(states[0], TongaState):
        return jax.tree.map(_compute_block_eigenpairs, states[0].basis, states[0].scales)
    return jax.tree.map(_compute_shared_eigenpairs, *states[0].entries)


def approximation_errors(
    gradients: Tree, ranks: Sequence[int], *, block_axes: BlockAxes = None
) -> ApproximationErrors:
    """Measures approximations of the uncentered covariance C, as in the paper's Figure 2.

    It uses the samples' Gram matrix where that is smaller than C, so it scales to large models.

    Args:
      gradients: A pytree like the parameters with a leading axis of samples, as from
        `jax.vmap(jax.grad(loss))`. Subtract their mean for the centered covariance.
      ranks: The ranks to evaluate.
      block_axes: As for `scale_by_tonga`, not counting the sample axis.

    Returns:
      The relative error of each kind of approximation.
    """
    if any(rank < 1 for rank in ranks):
        raise ValueError(f"ranks must be >= 1, got {list(ranks)}")
    leaves = [_to_float64(leaf) for leaf in jax.tree.leaves(gradients)]
    if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].ndim == 0:
        raise ValueError(
            "every leaf of gradients must have the same leading axis of samples, got shapes "
            f"{[leaf.shape for leaf in leaves]}"
        )
    samples = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)
    if not (np.isfinite(samples).all() and samples.any()):
        raise ValueError(
            f"gradients must be finite and not all zero, got a maximum of {abs(samples).max()}"
        )
    spectra = []
    one_sample = jax.tree.map(lambda leaf: leaf[0], gradients)
    layouts = _layout.resolve_layouts(one_sample, block_axes, _layout.make_last_axis_layout)
    for leaf, axes in zip(leaves, (layout.blocks for layout in layouts), strict=True):
        blocks = np.moveaxis(leaf, [axis + 1 for axis in axes], range(len(axes)))
        block_count = math.prod(blocks.shape[: len(axes)])
        spectra.append(_compute_squared_eigenvalues(blocks.reshape(block_count, len(leaf), -1)))
    spectrum = _compute_squared_eigenvalues(samples)

    def compute_error(captured: float) -> float:
        return max(float(1 - captured / spectrum.sum()), 0.0)

    return ApproximationErrors(
        diagonal=compute_error(np.square(np.square(abs(samples)).sum(0)).sum()),
        blocks=compute_error(sum(squares.sum() for squares in spectra)),
        block_low_rank=np.array(
            [compute_error(sum(s[:, :k].sum() for s in spectra)) for k in ranks]
        ),
        low_rank=np.array([compute_error(spectrum[:k].sum()) for k in ranks]),
    )


def _to_float64(array: Any) -> np.ndarray:
    return np.asarray(array, complex if np.iscomplexobj(array) else float)


def _compute_squared_eigenvalues(samples: np.ndarray) -> np.ndarray:
    wide = samples if samples.shape[-2] < samples.shape[-1] else samples.mT
    return np.square(np.linalg.eigvalsh(wide @ wide.conj().mT)[..., ::-1])


def _compute_block_eigenpairs(basis: jax.Array, scales: jax.Array) -> Eigenpairs:
    blocks, entries = scales.shape[1:], basis.shape[scales.ndim :]
    columns = _to_float64(basis).reshape(*blocks, len(scales), math.prod(entries))
    columns = columns * np.moveaxis(_to_float64(scales), 0, -1)[..., None]
    _, singular_values, vectors = np.linalg.svd(columns, full_matrices=False)
    return Eigenpairs(singular_values**2, vectors.reshape(*singular_values.shape, *entries))


def _compute_shared_eigenpairs(
    basis: jax.Array, normalized_eigenvalues: jax.Array, root_trace: jax.Array
) -> Eigenpairs:
    values = _to_float64(normalized_eigenvalues) * _to_float64(root_trace)[..., None] ** 2
    order = np.argsort(-values, -1)
    vectors = np.take_along_axis(
        _to_float64(basis),
        np.expand_dims(order, tuple(range(order.ndim, basis.ndim))),
        order.ndim - 1,
    )
    return Eigenpairs(np.take_along_axis(values, order, -1), vectors)
