"""The Jacobian J (rows, columns) of the residuals: stored, or recomputed one block at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tonga_optax import _xla
from tonga_optax._xla import contract

MAX_CONCATENATED_SIZE = 2**14  # elements; below it, a copy costs less than separate products

type Blocks = Sequence[Sequence[jax.Array]]  # by group of rows, then by leaf

_sum_arrays = functools.partial(functools.reduce, jnp.add)


class Jacobian(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...

    def multiply(self, vector: jax.Array) -> jax.Array:
        """Returns J v."""

    def multiply_transposed(self, vector: jax.Array) -> jax.Array:
        """Returns Jᵀ v."""

    def compute_column_norms(self) -> jax.Array:
        """Returns the L1 norms, which take one pass and cannot underflow."""

    def compute_gram(self, scales: jax.Array) -> jax.Array:
        """Returns Aᵀ A if `is_overdetermined`, and A Aᵀ otherwise, for A = J diag(`scales`)."""


def is_overdetermined(jacobian: Jacobian) -> bool:
    return jacobian.shape[0] >= jacobian.shape[1]


class StoredJacobian:
    """A grid of blocks, which is not concatenated unless it is small."""

    def __init__(self, blocks: Blocks) -> None:
        self.shape = _get_shape(blocks)
        is_small = self.shape[0] * self.shape[1] <= MAX_CONCATENATED_SIZE
        self._blocks = [[jnp.block([list(row) for row in blocks])]] if is_small else blocks
        self._columns = list(zip(*self._blocks, strict=True))

    def multiply(self, vector: jax.Array) -> jax.Array:
        pieces = _split_by_leaf(vector, self._blocks[0])
        matvec = functools.partial(contract, a_axes=[1], b_axes=[0])
        return jnp.concatenate([_sum_arrays(map(matvec, row, pieces)) for row in self._blocks])

    def multiply_transposed(self, vector: jax.Array) -> jax.Array:
        pieces = lax.split(vector, [len(row[0]) for row in self._blocks])
        vecmat = functools.partial(contract, a_axes=[0], b_axes=[0])
        return jnp.concatenate([_sum_arrays(map(vecmat, pieces, c)) for c in self._columns])

    def compute_column_norms(self) -> jax.Array:
        return jnp.concatenate([_sum_arrays(abs(x).sum(0) for x in c) for c in self._columns])

    def compute_gram(self, scales: jax.Array) -> jax.Array:
        return self.contract_axis(scales, 0 if is_overdetermined(self) else 1)

    def contract_axis(self, scales: jax.Array, axis: int) -> jax.Array:
        """Returns Aᵀ A for `axis` 0, and A Aᵀ for `axis` 1."""
        pieces = _split_by_leaf(scales, self._blocks[0])
        scaled: Any = [list(zip(row, pieces, strict=True)) for row in self._blocks]
        lines = list(zip(*scaled, strict=True)) if axis == 0 else scaled
        return _assemble_symmetric(functools.partial(_xla.sum_scaled_products, axis=axis), lines)


class UnrolledJacobian:
    """A few columns, each an array of its own, for many small fits under `jax.vmap`."""

    def __init__(self, blocks: Blocks) -> None:
        matrix = jnp.block([list(row) for row in blocks])
        self.shape, self._columns = (len(matrix), matrix.shape[1]), jnp.unstack(matrix, axis=1)

    def multiply(self, vector: jax.Array) -> jax.Array:
        return _sum_arrays(map(jnp.multiply, self._columns, jnp.unstack(vector)))

    def multiply_transposed(self, vector: jax.Array) -> jax.Array:
        return jnp.stack([(column * vector).sum() for column in self._columns])

    def compute_column_norms(self) -> jax.Array:
        return jnp.stack([abs(column).sum() for column in self._columns])

    def compute_gram(self, scales: jax.Array) -> jax.Array:
        columns = list(map(jnp.multiply, self._columns, jnp.unstack(scales)))
        return _assemble_symmetric(lambda a, b: (a * b).sum(), columns)


def store_blocks(blocks: Blocks) -> Jacobian:
    row_count, column_count = _get_shape(blocks)
    is_narrow = column_count <= min(row_count, _xla.MAX_UNROLLED_SIZE)
    return UnrolledJacobian(blocks) if is_narrow else StoredJacobian(blocks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockedJacobian:
    """Holds at most two blocks of rows at a time, and takes products by autodiff.

    Attributes:
      compute_block: Maps a block's index to its rows (block_size, columns), one matrix a leaf.
      is_row: (block_count, block_size): False for the zero rows that pad a block.
    """

    shape: tuple[int, int]
    multiply: Callable[[jax.Array], jax.Array]
    multiply_transposed: Callable[[jax.Array], jax.Array]
    compute_block: Callable[[jax.Array], Sequence[jax.Array]]
    is_row: np.ndarray
    dtype: Any

    def compute_column_norms(self) -> jax.Array:
        return self._sum_over_blocks(lambda block: block.compute_column_norms(), self.shape[1:])

    def compute_gram(self, scales: jax.Array) -> jax.Array:
        if is_overdetermined(self):
            return self._sum_over_blocks(
                lambda block: block.contract_axis(scales, 0), self.shape[1:] * 2
            )
        block_count, block_size = self.is_row.shape

        def compute_scaled_block(index: jax.Array) -> list[jax.Array]:
            block = self.compute_block(index)
            return [x * s[None] for x, s in zip(block, _split_by_leaf(scales, block), strict=True)]

        def fill_block_row(i: jax.Array, gram: jax.Array) -> jax.Array:
            first = compute_scaled_block(i)

            def fill_tile(j: jax.Array, gram: jax.Array) -> jax.Array:
                pairs = zip(first, compute_scaled_block(j), strict=True)
                tile = _sum_arrays(contract(a, b, [1], [1]) for a, b in pairs)
                return gram.at[i, :, j].set(tile).at[j, :, i].set(tile.T)

            return lax.fori_loop(0, i + 1, fill_tile, gram)

        gram = jnp.zeros((block_count, block_size) * 2, self.dtype)
        gram = lax.fori_loop(0, block_count, fill_block_row, gram).reshape(self.is_row.size, -1)
        return gram[np.ix_(*[np.flatnonzero(self.is_row)] * 2)]

    def _sum_over_blocks(self, function: Callable[..., jax.Array], shape: Any) -> jax.Array:
        def add_block(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + function(StoredJacobian([self.compute_block(index)]))

        return lax.fori_loop(0, len(self.is_row), add_block, jnp.zeros(shape, self.dtype))


def _get_shape(blocks: Blocks) -> tuple[int, int]:
    return sum(len(row[0]) for row in blocks), sum(x.shape[1] for x in blocks[0])


def _assemble_symmetric(compute_tile: Callable[[Any, Any], Any], items: Sequence[Any]) -> jax.Array:
    lower = [[compute_tile(a, b) for b in items[: i + 1]] for i, a in enumerate(items)]
    indices = range(len(items))
    return jnp.block([[lower[i][j] if j <= i else lower[j][i].T for j in indices] for i in indices])


def _split_by_leaf(vector: jax.Array, row: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return lax.split(vector, [x.shape[1] for x in row])
