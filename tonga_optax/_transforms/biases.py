"""Places each bias in the block of its unit, as the paper does."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tonga_optax import _boxes
from tonga_optax._layout import UNITS_FIRST_NAME, Shape
from tonga_optax._tree import Tree

BIAS_NAMES = ("bias", "b")
KERNEL_NAMES = ("kernel", "w", UNITS_FIRST_NAME)


class _Layer(NamedTuple):
    kernel_index: int  # among the leaves
    bias_index: int
    units_first: bool


def join_biases(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Passes each layer to `inner` as one matrix (inputs + 1, units), whose last row is the bias.

    A leaf named `bias` or `b` is paired with a sibling `kernel`, `w` or `weight` that has as many
    units on its last axes, or else on its first. For a `weight`, Equinox's name for (units,
    inputs), the first axis takes precedence. `inner` receives the joined matrix instead of the
    kernel, and None instead of the bias. Other leaves are unchanged.

    Args:
      inner: Any Optax transformation.

    Returns:
      A transformation with the state of `inner`.

    Example:
      >>> import jax.numpy as jnp, tonga_optax
      >>> layer = {"kernel": jnp.zeros((16, 50)), "bias": jnp.zeros(50)}
      >>> state = tonga_optax.join_biases(tonga_optax.scale_by_tonga()).init(layer)
      >>> state.basis["kernel"].shape  # 50 blocks of 17 entries
      (50, 55, 17)
    """
    wrapped = optax.with_extra_args_support(inner)

    def init_fn(params: Tree) -> Any:
        return inner.init(_join_layers(params))

    def update_fn(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
        joined, state = wrapped.update(
            _join_layers(updates), state, _join_layers(params), **extra_args
        )
        return _split_layers(joined, updates), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _join_layers(tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    for kernel_index, bias_index, units_first in _find_layers(tree):
        row, kernel = leaves[bias_index].reshape(1, -1), leaves[kernel_index]
        matrix = kernel.reshape(row.size, -1).T if units_first else kernel.reshape(-1, row.size)
        leaves[kernel_index], leaves[bias_index] = jnp.concatenate([matrix, row]), None
    joined = jax.tree.unflatten(structure, leaves)
    # NNX cannot store an empty box.
    return jax.tree.map(lambda x: x if jax.tree.leaves(x) else None, joined, is_leaf=_boxes.is_box)


def _split_layers(joined: Tree, like: Tree) -> Tree:
    (originals, structure), layers = jax.tree.flatten(like), _find_layers(like)
    leaves = jax.tree.leaves(joined)
    for bias_index in sorted(layer.bias_index for layer in layers):
        leaves.insert(bias_index, None)
    for kernel_index, bias_index, units_first in layers:
        matrix, row = leaves[kernel_index][:-1], leaves[kernel_index][-1]
        for index, array in (kernel_index, matrix.T if units_first else matrix), (bias_index, row):
            leaves[index] = array.reshape(originals[index].shape).astype(originals[index].dtype)
    return jax.tree.unflatten(structure, leaves)


def _find_layers(tree: Tree) -> list[_Layer]:
    unpaired = {
        _boxes.get_path_names(path): (index, jnp.shape(leaf))
        for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree))
    }
    layers = []
    for names, (bias_index, bias_shape) in list(unpaired.items()):
        if not (names and names[-1] in BIAS_NAMES):
            continue
        for name in KERNEL_NAMES:
            kernel_index, kernel_shape = unpaired.get((*names[:-1], name), (0, ()))
            fits_first, fits_last = _match_unit_axes(kernel_shape, bias_shape)
            if fits_first or fits_last:
                units_first = fits_first if name == UNITS_FIRST_NAME else not fits_last
                layers.append(_Layer(kernel_index, bias_index, units_first))
                del unpaired[*names[:-1], name]
                break
    return layers


def _match_unit_axes(kernel: Shape, bias: Shape) -> tuple[bool, bool]:
    """Returns whether `bias` matches the first axis of `kernel`, and whether its last axes."""
    if 0 in kernel or not kernel:
        return False, False
    # Equinox gives a convolution's bias trailing axes of length 1.
    fits_first = len(kernel) > 1 and bias == (kernel[0], *[1] * (len(bias) - 1))
    return fits_first, len(kernel) > len(bias) and kernel[len(kernel) - len(bias) :] == bias
