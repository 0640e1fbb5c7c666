"""How a leaf's axes form matrices: given by `block_axes`, or inferred from its shape and name.

A block is the incoming weights of one unit, and an entry is one weight of a block. A dense kernel
(inputs, outputs) is thus a matrix (entries, blocks).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tonga_optax import _boxes, _validation

type Axes = tuple[int, ...]
type Shape = tuple[int, ...]
type BlockAxes = int | Axes | Callable[[Any], Any] | None
type LayoutInferenceFn = Callable[[Shape, tuple[str, ...]], Layout]

VECTOR_NAMES = ("bias", "b", "scale", "offset")
UNITS_FIRST_NAME = "weight"  # Equinox's name for (units, inputs, ...)
MAX_WINDOW_LENGTH = 16  # of a convolution
MIN_EMBEDDING_ASPECT_RATIO = 8  # above it, a `weight` is an embedding table (vocabulary, units)
MIN_STACKED_MATRIX_SIZE = 1024  # smaller matrices of a stack share their covariances


class Layout(NamedTuple):
    """A leaf as matrices (stack, entries, blocks). Each of its axes belongs to one of the three."""

    shape: Shape
    stack: Axes
    entries: Axes
    blocks: Axes

    def get_size(self, axes: Axes) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def is_matrix(self) -> bool:
        return self.get_size(self.entries) > 1 and self.get_size(self.blocks) > 1

    @property
    def units(self) -> Axes:
        """The axes that index the blocks of the whole stack."""
        return self.stack + self.blocks

    def compute_row_and_column_means(self, leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the means of the rows (*stack, *entries) and columns (*stack, *blocks)."""
        return leaf.mean(self.blocks), leaf.mean(self.entries)

    def compute_outer_product(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """Multiplies (*stack, *entries) and (*stack, *blocks) into the leaf's shape."""
        return jnp.expand_dims(rows, self.blocks) * jnp.expand_dims(columns, self.entries)

    def compute_matrix_means(self, array: jax.Array) -> jax.Array:
        """Averages `array` (*stack, ...) into (*stack,)."""
        return array.mean(range(len(self.stack), array.ndim))

    def to_matrices(self, leaf: jax.Array) -> jax.Array:
        """Reshapes `leaf` to (stack, entries, blocks)."""
        sizes = [self.get_size(axes) for axes in (self.stack, self.entries, self.blocks)]
        return leaf.transpose(self.stack + self.entries + self.blocks).reshape(sizes)

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        order = self.stack + self.entries + self.blocks
        return matrices.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))


def make_last_axis_layout(shape: Shape, names: tuple[str, ...] = ()) -> Layout:
    return _make_layout(shape, 0, (len(shape) - 1,) if len(shape) > 1 else ())


def infer_layout(shape: Shape, names: tuple[str, ...]) -> Layout:
    """Infers a kind of layer from the trailing axes. Any leading axes stack such layers."""
    ndim, leaf_name = len(shape), names[-1] if names else ""
    if sum(length > 1 for length in shape) < 2 or leaf_name in VECTOR_NAMES:
        return _make_layout(shape, 0, ())
    path, last_axis = "/".join(names).lower(), (ndim - 1,)
    if leaf_name not in ("kernel", "w") and (window_ndim := _count_trailing_window_axes(shape)):
        output_axis = ndim - window_ndim - 2
        return _make_layout(shape, output_axis, (output_axis,))
    if leaf_name == UNITS_FIRST_NAME:
        is_embedding = shape[-2] > MIN_EMBEDDING_ASPECT_RATIO * shape[-1]
        return _make_layout(shape, ndim - 2, last_axis if is_embedding else (ndim - 2,))
    if ndim == 2:
        return _make_layout(shape, 0, last_axis)
    first, middle, last = shape[-3:]
    is_attention = "att" in path
    # A stack of four layers that widen by a factor of four has the shape of four heads.
    if first * middle == last and (first > 4 or is_attention):
        return _make_layout(shape, ndim - 3, last_axis)  # (heads, head width, outputs)
    if window_ndim := _count_leading_window_axes(shape, "conv" in path):
        return _make_layout(shape, ndim - window_ndim - 2, last_axis)
    if first > max(middle, last, MAX_WINDOW_LENGTH) or (is_attention and first == middle * last):
        return _make_layout(shape, ndim - 3, (ndim - 2, ndim - 1))  # (inputs, heads, head width)
    return _make_layout(shape, ndim - 2, last_axis)


def resolve_layouts(
    tree: Any, block_axes: BlockAxes, default: LayoutInferenceFn = infer_layout
) -> list[Layout]:
    """Returns the layout of each leaf: from `block_axes`, or from `default` where that is None."""
    leaves = jax.tree.leaves_with_path(tree)
    specs = [block_axes] * len(leaves)
    if leaves and callable(block_axes):
        spec_tree, structure = block_axes(tree), jax.tree.structure(tree)
        try:
            specs = structure.flatten_up_to(spec_tree)  # type: ignore[attr-defined]
        except ValueError as error:
            raise ValueError(
                f"block_axes must return a pytree with the parameters' structure: {error}"
            ) from None
    return [
        default(jnp.shape(leaf), _boxes.get_path_names(path))
        if spec is None
        else _parse_block_axes(spec, jnp.shape(leaf), jax.tree_util.keystr(path))
        for spec, (path, leaf) in zip(specs, leaves, strict=True)
    ]


def _parse_block_axes(spec: Any, shape: Shape, leaf_name: str) -> Layout:
    _validation.check_static("block_axes", spec)
    ndim, axes = len(shape), tuple(spec) if isinstance(spec, tuple | list) else (spec,)
    in_range = all(isinstance(axis, int | np.integer) and -ndim <= axis < ndim for axis in axes)
    if not in_range or len({axis % ndim for axis in axes}) < len(axes):
        raise ValueError(
            f"block_axes must be distinct integers in [{-ndim}, {ndim}) for the leaf {leaf_name} "
            f"of shape {shape}, got {spec!r}"
        )
    return _make_layout(shape, 0, tuple(sorted(int(axis) % ndim for axis in axes)))


def _count_trailing_window_axes(shape: Shape) -> int:
    """Counts the window axes if `shape` resembles a convolution (outputs, inputs, *window)."""
    length, window_ndim = shape[-1], min(_count_equal_trailing_axes(shape), len(shape) - 2)
    if window_ndim < 1 or length > MAX_WINDOW_LENGTH or shape[-window_ndim - 2] <= length:
        return 0
    is_low_rank_factor = window_ndim == 1 and length >= 4 and length % 2 == 0
    return 0 if is_low_rank_factor else window_ndim


def _count_leading_window_axes(shape: Shape, is_named_convolution: bool) -> int:
    """Counts the window axes if `shape` resembles a convolution (*window, inputs, outputs)."""
    window_ndim = _count_equal_trailing_axes(shape[:-2])
    is_small_square = window_ndim > 1 and shape[-3] <= MAX_WINDOW_LENGTH
    return window_ndim if is_named_convolution or is_small_square else 0


def _count_equal_trailing_axes(shape: Shape) -> int:
    return next((i for i, length in enumerate(shape[::-1]) if length != shape[-1]), len(shape))


def _make_layout(shape: Shape, stack_ndim: int, blocks: Axes) -> Layout:
    if math.prod(shape[stack_ndim:]) < MIN_STACKED_MATRIX_SIZE:
        stack_ndim = 0
    entries = tuple(axis for axis in range(stack_ndim, len(shape)) if axis not in blocks)
    return Layout(shape, tuple(range(stack_ndim)), entries, blocks)
