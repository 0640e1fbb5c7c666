"""Formulations that exist only for XLA's sake. Each says what the plain form would cost."""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CHUNK_ELEMENT_COUNT = 2**20
MIN_CHUNK_WIDTH = 256
# Up to this length, unrolling an axis is several times as fast as batched matrix routines.
MAX_UNROLLED_SIZE = 6

type ScaledMatrix = tuple[jax.Array, jax.Array]  # a matrix, and a factor for each of its columns

# XLA rewrites (a / b) / b as a / b², which can overflow. It rewrites nothing across this.
prevent_reassociation = lax.optimization_barrier


class Batching(enum.Enum):
    """How leaves of equal shape are processed. Stacking them compiles a function only once."""

    # Stacked under `jax.vmap`. XLA cancels the unstacking against the next stage's stacking.
    VECTORIZED = enum.auto()
    # The same, for a stage whose successor processes one leaf at a time.
    VECTORIZED_FINAL = enum.auto()
    # Stacked under `map_leading_axis`, for functions that consist of matrix products.
    SEQUENTIAL = enum.auto()
    # Not stacked, for elementwise functions between two stages that stack. Stacking their state
    # as well would make the whole update 10 to 20% slower.
    ELEMENTWISE = enum.auto()
    # Not stacked, for a state that is too large to copy.
    NONE = enum.auto()


def map_equal_leaves[State](
    function: Callable[[Any], tuple[jax.Array, State]], arguments: Sequence[Any], batching: Batching
) -> list[tuple[jax.Array, State]]:
    """Returns `[function(a) for a in arguments]`, for equal named tuples with a field `update`."""
    if len(arguments) == 1:
        return [function(arguments[0])]
    if batching is Batching.ELEMENTWISE:
        # XLA cancels this stacking against the previous stage's slices, so it copies nothing.
        updates = _unstack_dynamically(jnp.stack([a.update for a in arguments]), len(arguments))
        apply = jax.jit(function)  # traced once
        return [apply(a._replace(update=u)) for a, u in zip(arguments, updates, strict=True)]
    transform: Any = map_leading_axis if batching is Batching.SEQUENTIAL else jax.vmap
    stacked, states = transform(function)(jax.tree.map(lambda *xs: jnp.stack(xs), *arguments))
    if batching is Batching.VECTORIZED_FINAL:
        return _unstack_dynamically((stacked, states), len(arguments))
    states = _unstack_dynamically(states, len(arguments))
    return list(zip(jnp.unstack(stacked), states, strict=True))


def map_leading_axis(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Like `jax.vmap`, but a loop on the CPU, where batched matrix products are slower."""

    def apply_mapped(stacked: Any) -> Any:
        if len(jax.tree.leaves(stacked)[0]) == 1:
            return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], stacked)))
        map_sequentially = functools.partial(lax.map, function)
        return lax.platform_dependent(stacked, cpu=map_sequentially, default=jax.vmap(function))

    return apply_mapped


def _unstack_dynamically(stacked: Any, length: int) -> list[Any]:
    """Slices at opaque indices, which share one kernel. Each static slice compiles its own."""
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    indices = lax.optimization_barrier([np.int32(index) for index in range(length)])
    return [jax.tree.map(functools.partial(take, index=index), stacked) for index in indices]


def contract(
    a: jax.Array, b: jax.Array, a_axes: Iterable[int], b_axes: Iterable[int], batch_ndim: int = 0
) -> jax.Array:
    """Like `jnp.tensordot` with `batch_ndim` shared leading axes, never in TF32 or bfloat16."""
    dimensions = ((tuple(a_axes), tuple(b_axes)), (tuple(range(batch_ndim)),) * 2)
    dot = functools.partial(lax.dot_general, dimension_numbers=dimensions)
    # The CPU's default is full precision already, and "highest" selects a 4 times slower kernel.
    return lax.platform_dependent(
        a,
        b.astype(a.dtype),
        cpu=functools.partial(dot, precision="default"),
        default=functools.partial(dot, precision="highest"),
    )


def sum_scaled_products(
    a: Sequence[ScaledMatrix], b: Sequence[ScaledMatrix], axis: int
) -> jax.Array:
    """Returns the sum of the products of pairs of matrices, each contracted along `axis`.

    XLA would materialize every scaled matrix at once, so they are formed one chunk at a time.
    """
    total = jnp.zeros((a[0][0].shape[1 - axis], b[0][0].shape[1 - axis]), a[0][0].dtype)
    width = max(CHUNK_ELEMENT_COUNT // max(*total.shape, 1), MIN_CHUNK_WIDTH)

    def scale_chunk(matrix: jax.Array, scales: jax.Array, start: Any, size: int) -> jax.Array:
        scales = lax.dynamic_slice_in_dim(scales, start, size) if axis else scales
        return lax.dynamic_slice_in_dim(matrix, start, size, axis) * scales[None]

    def add_chunk(total: jax.Array, pair: Any, start: Any, size: int) -> jax.Array:
        total, start, scales = lax.optimization_barrier((total, start, [s for _, s in pair]))
        x, y = (scale_chunk(m, s, start, size) for (m, _), s in zip(pair, scales, strict=True))
        return total + contract(x, y, [axis], [axis])

    for pair in zip(a, b, strict=True):
        chunk_count, remainder = divmod(pair[0][0].shape[axis], width)
        if chunk_count:
            total = lax.fori_loop(
                0, chunk_count, lambda i, t, pair=pair: add_chunk(t, pair, i * width, width), total
            )
        if remainder:
            total = add_chunk(total, pair, chunk_count * width, remainder)
    return total


def update_in_place_if[State](
    condition: jax.Array, function: Callable[[State], State], state: State, *, after: jax.Array
) -> State:
    """Returns `function(state)` if `condition` holds, and `state` otherwise, without a copy.

    `after` is a value that was computed from `state`. If it is all NaN, nothing is updated.
    """
    # Without a data dependency on `after`, XLA copies the state to let the two run concurrently.
    return apply_if(function, condition & ~jnp.isnan(after).all(), state)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply_if(function: Callable[[Any], Any], condition: jax.Array, state: Any) -> Any:
    """A loop of 0 or 1 iterations. `lax.cond` copies the state, and runs both branches in vmap."""
    return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, state: function(state), state)


@apply_if.defjvp
def _apply_if_jvp(function: Callable[[Any], Any], primals: Any, tangents: Any) -> Any:
    condition, state = primals
    return jax.jvp(lambda s: lax.cond(condition, function, lambda s: s, s), (state,), tangents[1:])


def call_with_auto_axes[Result](
    function: Callable[..., Result], *arguments: Any, sharded_like: Any
) -> Result:
    """Calls `function` with XLA choosing the intermediate shardings, also on explicit mesh axes.

    The result must have the structure of `sharded_like`, and gets its shardings.
    """
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arguments))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, sharded_like)
        return jax.sharding.auto_axes(function, out_sharding=specs)(*arguments)
