"""Flax's metadata boxes, which annotate how a parameter is sharded. Flax is not imported."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

NNX_SHARDING_KEYS = ("sharding_names", "out_sharding", "optimizer_sharding")


def is_box(node: Any) -> bool:
    return hasattr(node, "unbox") or hasattr(node, "get_metadata")


def wrap_with_metadata(box: Any, array: jax.Array, source_axes: Sequence[int | None]) -> Any:
    """Wraps `array` in a copy of `box`, with axis i sharded like the box's `source_axes[i]`."""

    def remap_axes(annotation: Any) -> Any:
        if isinstance(annotation, NamedSharding):
            return NamedSharding(annotation.mesh, remap_axes(annotation.spec))
        name_by_axis: dict[int | None, Any] = dict(enumerate(annotation))
        names = tuple(name_by_axis.get(axis) for axis in source_axes)
        return PartitionSpec(*names) if isinstance(annotation, PartitionSpec) else names

    if not is_box(box):
        return array
    is_linen = hasattr(box, "unbox")
    metadata, keys = (vars(box), ["names"]) if is_linen else (box.get_metadata(), NNX_SHARDING_KEYS)
    changes = {key: remap_axes(metadata[key]) for key in keys if metadata.get(key) is not None}
    return box.replace(value=array, **changes) if changes else jax.tree.map(lambda _: array, box)


def get_path_names(path: Any) -> tuple[str, ...]:
    """Returns the keys of a pytree path as strings, without the `.value` of a box."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
