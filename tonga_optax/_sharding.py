"""Shardings for an optimizer's state."""

from typing import Any

import jax
import optax
from jax.sharding import AxisType, Mesh, NamedSharding

from tonga_optax._tree import Tree


def state_shardings(optimizer: optax.GradientTransformation, params: Tree) -> Tree:
    """Returns the sharding of each array of `optimizer.init(params)`, without allocating it.

    Use it as `out_shardings` of a jitted `init` or step, or to restore a checkpoint.

    Args:
      optimizer: Any Optax transformation.
      params: Arrays or `jax.ShapeDtypeStruct`s, each with a `NamedSharding` on one mesh.

    Returns:
      A pytree of `NamedSharding`s with the state's structure.
    """
    shardings = [leaf.sharding for leaf in jax.tree.leaves(params)]
    if not shardings or not all(isinstance(sharding, NamedSharding) for sharding in shardings):
        raise ValueError(
            f"every leaf of params must have a NamedSharding, got {set(shardings) or 'no leaves'}. "
            "Shard the parameters with jax.device_put"
        )
    mesh = shardings[0].mesh
    # On explicit axes, shardings are part of the types that tracing infers.
    explicit = Mesh(mesh.devices, mesh.axis_names, (AxisType.Explicit,) * len(mesh.axis_names))

    def make_abstract(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(explicit, leaf.sharding.spec)  # type: ignore[attr-defined]
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    with jax.sharding.use_abstract_mesh(explicit.abstract_mesh):
        jaxpr, state = jax.make_jaxpr(optimizer.init, return_shape=True)(
            jax.tree.map(make_abstract, params)
        )
    avals: list[Any] = jaxpr.out_avals
    return jax.tree.unflatten(
        jax.tree.structure(state), [NamedSharding(mesh, aval.sharding.spec) for aval in avals]
    )
