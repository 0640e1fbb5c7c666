"""Shards arrays by rows over a device mesh. With `mesh=None`, nothing is sharded."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tsne_init._util.inputs import Array


def flatten_mesh(mesh: Mesh | None) -> Mesh | None:
    """Returns a mesh of the same devices with one automatic axis, "rows"."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}")
    return Mesh(mesh.devices.ravel(), ("rows",), (AxisType.Auto,))


def enter_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager:
    """Returns a context in which `mesh` overrides the mesh that the user has set."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def enter_mesh_of(array: Array) -> contextlib.AbstractContextManager:
    """Returns `enter_mesh` for the mesh that a concrete `array` is sharded over, if any."""
    return enter_mesh(getattr(array.sharding, "mesh", None))


def put_array(array: Array, mesh: Mesh | None, *, split: bool = False) -> Array:
    """Transfers `array` to the devices: replicated, or with `split` sharded along axis 0."""
    if mesh is None:
        # A `ShapeDtypeStruct` stands in for an array when a program is compiled ahead of time.
        return array if isinstance(array, jax.ShapeDtypeStruct) else jax.device_put(array)
    array = np.asarray(array)
    sharding = NamedSharding(
        mesh, PartitionSpec("rows" if split else None) if array.ndim else PartitionSpec()
    )
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def fetch_arrays(tree: Any) -> Any:
    """Returns complete NumPy copies, also of arrays that are sharded over several processes."""

    def fetch_array(array: Array) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(fetch_array, tree)


def count_devices(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def map_shards(function: Callable, replicated: Any, sharded: Any, mesh: Mesh | None) -> Any:
    """Calls `function(replicated, its rows of sharded)` on each device, and shards the results."""
    if mesh is not None:
        rows = PartitionSpec("rows")
        function = jax.shard_map(
            function, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
        )
    return function(replicated, sharded)


def fold_over_shards[T](
    function: Callable[[T, Any], T], initial: T, shard: Any, mesh: Mesh | None
) -> T:
    """Inside `map_shards`, folds `function` over all devices' shards, passed around a ring."""
    if mesh is None:
        return function(initial, shard)
    ring = [(device, (device + 1) % mesh.size) for device in range(mesh.size)]

    def visit_next(_: Any, carry: tuple[T, Any]) -> tuple[T, Any]:
        return function(*carry), jax.lax.ppermute(carry[1], "rows", ring)

    return jax.lax.fori_loop(0, mesh.size, visit_next, (initial, shard))[0]


def map_row_blocks(function: Callable, arrays: Any, max_block_size: int) -> Any:
    """Applies the row-wise `function` to equal blocks of rows in a loop, to bound its memory.

    `lax.map` with a `batch_size` would compile `function` a second time, for the remainder.
    """
    n_rows = len(jax.tree.leaves(arrays)[0])
    block_count = -(-n_rows // max(max_block_size, 1))
    block_size = -(-n_rows // block_count)

    def compute_block(start: Array) -> Any:
        return function(
            jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, block_size), arrays)
        )

    def write_block(index: Array, outputs: Any) -> Any:
        start = jnp.minimum(index * block_size, n_rows - block_size)  # the last block overlaps
        return jax.tree.map(
            lambda output, block: jax.lax.dynamic_update_slice_in_dim(output, block, start, 0),
            outputs,
            compute_block(start),
        )

    if block_count == 1:
        return function(arrays)
    shapes = jax.eval_shape(compute_block, 0)
    outputs = jax.tree.map(lambda s: jnp.zeros((n_rows, *s.shape[1:]), s.dtype), shapes)
    return jax.lax.fori_loop(0, block_count, write_block, outputs)


def shard_rows(array: jax.Array, mesh: Mesh | None, axis: int = 0) -> jax.Array:
    """Inside `jit`, constrains `array` to be sharded along `axis`."""
    return _constrain_sharding(array, mesh, *[None] * axis, "rows")


def replicate_arrays[T](tree: T, mesh: Mesh | None) -> T:
    """Inside `jit`, constrains every array of `tree` to be replicated."""
    return _constrain_sharding(tree, mesh)


def _constrain_sharding[T](tree: T, mesh: Mesh | None, *spec: str | None) -> T:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*spec)))
