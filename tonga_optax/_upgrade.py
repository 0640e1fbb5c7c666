"""Migrates checkpoints of earlier releases to the current state.

Stored keys are written out here, so that renaming a field cannot silently change a migration.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tonga_optax import _layout
from tonga_optax._layout import Shape
from tonga_optax._transforms.batch import BatchTongaState
from tonga_optax._transforms.scaling import RunningNormState
from tonga_optax._transforms.tied import TiedTongaState
from tonga_optax._tree import Tree

type Path = tuple[str, ...]
type Arrays = dict[Path, Any]

FACTOR_KEYS = ("entries", "blocks")
SPECTRUM_KEYS = ("basis", "shares", "root_trace")
COVARIANCE_KEYS = ("basis", "gram", "scales")
BATCH_FORMAT_2_KEYS = ("count", "direction")  # format 3 adds the adaptive damping's statistics
# Format 1 summed the gradients with a momentum of 0.9, whereas format 2 averages them.
SUM_TO_MEAN = 0.1
MAX_MIGRATED_NORM_COUNT = 10  # the weight, in steps, that format 1's gradient norm keeps
# The gating statistics of stationary gradients, small enough for the next few steps to override.
STATIONARY_NORMS = (1, 0.01, 0.01)


class _Axes(NamedTuple):
    """The lengths of a matrix leaf's axes, by role."""

    stack: Shape
    entries: Shape
    blocks: Shape


def upgrade_state(stored: Tree, fresh: Tree) -> Tree:
    """Loads the optimizer state from a checkpoint of this or any earlier release.

    The step count, the momentum and the eigenvectors carry over. Statistics that the earlier
    release did not store are reinitialized, as are the eigenvectors of a leaf whose inferred axes
    have changed.

    Args:
      stored: The state as nested dicts of arrays, as `flax.serialization.msgpack_restore` or an
        Orbax restore without a target returns it. The optimizer may be inside Optax's wrappers or
        a `TrainState`.
      fresh: `optimizer.init(params)` or its `jax.eval_shape`, for the optimizer that wrote the
        checkpoint.

    Returns:
      A state with the structure, dtypes and shardings of `fresh`.

    Raises:
      ValueError: If the checkpoint is of another optimizer or another model.

    Example:
      >>> import flax.serialization, jax.numpy as jnp, optax, tonga_optax
      >>> optimizer, params = tonga_optax.scale_by_tied_tonga(), {"w": jnp.ones((8, 4))}
      >>> checkpoint = flax.serialization.to_bytes(optimizer.init(params)._replace(count=7))
      >>> stored = flax.serialization.msgpack_restore(checkpoint)
      >>> int(tonga_optax.upgrade_state(stored, optimizer.init(params)).count)
      7
    """
    if isinstance(stored, bytes):
        raise TypeError(
            "stored must be nested dicts of arrays, got bytes. "
            "Decode them with flax.serialization.msgpack_restore"
        )
    arrays = _flatten_by_path(stored)
    for key_path, node in jax.tree.leaves_with_path(fresh, is_leaf=_has_migration):
        if _has_migration(node):
            prefix = _get_names(key_path)
            arrays |= _add_prefix(prefix, _migrate_node(_pop_prefix(arrays, prefix), node))
    targets = _flatten_by_path(fresh)
    for path in sorted(arrays.keys() | targets.keys()):
        actual, expected = (np.shape(a[path]) if path in a else None for a in (arrays, targets))
        if actual != expected:
            raise _make_mismatch_error(path, expected, actual)
    return jax.tree.map_with_path(lambda path, x: _convert_like(arrays[_get_names(path)], x), fresh)


def _has_migration(node: Any) -> bool:
    is_alias = type(node) is tuple and any(isinstance(s, RunningNormState) for s in node[:1])
    return is_alias or isinstance(node, TiedTongaState | BatchTongaState)


def _migrate_node(stored: Arrays, target_state: Any) -> Arrays:
    # Only shapes and dtypes are read, since the target may be abstract.
    zeros = {
        path: np.broadcast_to(np.zeros((), jnp.result_type(leaf)), np.shape(leaf))
        for path, leaf in _flatten_by_path(target_state).items()
    }
    if isinstance(target_state, BatchTongaState):
        is_format_2 = all(path[0] in BATCH_FORMAT_2_KEYS for path in stored)
        added = {path: a for path, a in zeros.items() if path[0] not in BATCH_FORMAT_2_KEYS}
        return stored | added if is_format_2 else stored
    if isinstance(target_state, TiedTongaState):
        _check_same_leaves(stored, zeros)
        return _migrate_spectra(stored, zeros, 1.0)
    return _migrate_alias(stored, zeros) if ("0", "0", "count") in stored else stored


def _migrate_alias(stored: Arrays, zeros: Arrays) -> Arrays:
    """Format 1 was ((gradient norms, preconditioner with momentum, update RMS), decay, rate)."""
    count, inner_prefix = stored["0", "0", "count"], ("2", "inner", "0")
    migrated = {path: array for path, array in zeros.items() if path[0] in ("0", "1", "2")}
    inner_zeros = _pop_prefix(migrated, inner_prefix)
    migrated |= _add_prefix(("3",), _pop_prefix(stored, ("1",)))
    migrated |= _add_prefix(("4",), _pop_prefix(stored, ("2",)))
    migrated["2", "steps"] = count
    for leaf, norm in _pop_prefix(stored, ("0", "0", "norm")).items():
        norm_count = (norm > 0) * min(count, MAX_MIGRATED_NORM_COUNT)
        migrated["0", "norms", *leaf] = np.array([norm, norm_count, 0])
    traces = _pop_prefix(stored, ("0", "1", "momentum"))
    for path, array in zeros.items():
        if path[:2] in (("2", "entries"), ("2", "blocks")):
            migrated[path] = np.ones(array.shape)
        elif path[:2] == ("2", "norms"):
            migrated[path] = np.broadcast_to(STATIONARY_NORMS, array.shape)
    for leaf, trace in traces.items():
        migrated["2", "momentum", *leaf] = trace / np.maximum(abs(trace), 1 / SUM_TO_MEAN)
    inner = _pop_prefix(stored, ("0", "1"))
    if any(path[0] in FACTOR_KEYS for path in inner_zeros):
        inner = _migrate_spectra(inner, inner_zeros, SUM_TO_MEAN)
    else:
        inner = _migrate_covariances(inner, inner_zeros)
    return migrated | _add_prefix(inner_prefix, inner)


def _list_spectrum_leaves(stored: Arrays, zeros: Arrays) -> list[Path]:
    return [path[2:] for path in zeros if path[:2] == ("entries", "basis") and path in stored]


def _check_same_leaves(stored: Arrays, zeros: Arrays) -> None:
    """Checks that each leaf has the stored axes, or is a format 1 leaf with newly inferred ones."""
    for leaf in _list_spectrum_leaves(stored, zeros):
        actual, expected = _get_axes(stored, leaf), _get_axes(zeros, leaf)
        if actual == expected:
            continue
        if actual is None:  # format 1 took a leaf for a vector if its last axis had length 1
            is_same_leaf = expected is not None and 1 in expected.entries + expected.blocks
        else:  # format 1 had no stacks, and its blocks were the last axis
            inferred = _infer_axes(actual.entries + actual.blocks, leaf)
            is_same_leaf = not actual.stack and len(actual.blocks) == 1 and inferred == expected
        if not is_same_leaf:
            shapes = (sum(axes, ()) if axes else "(n,)" for axes in (expected, actual))
            raise _make_mismatch_error(leaf, *shapes)


def _get_axes(arrays: Arrays, leaf: Path) -> _Axes | None:
    """Returns the axes that a leaf's spectra describe, or None for a vector's placeholders."""
    stack = np.shape(arrays["entries", "root_trace", *leaf])
    entries, blocks = (arrays[key, "basis", *leaf].shape[len(stack) + 1 :] for key in FACTOR_KEYS)
    return _Axes(stack, entries, blocks) if entries else None


def _infer_axes(shape: Shape, leaf: Path) -> _Axes | None:
    layout = _layout.infer_layout(shape, leaf)
    groups = (layout.stack, layout.entries, layout.blocks)
    axes = _Axes(*(tuple(shape[axis] for axis in group) for group in groups))
    return axes if layout.is_matrix else None


def _migrate_spectra(stored: Arrays, zeros: Arrays, scale: float) -> Arrays:
    """Gives each factor the stored eigenpairs that fit it: its own, or else the other factor's."""
    migrated = dict(stored)
    for leaf in _list_spectrum_leaves(stored, zeros):
        for factor, other in (FACTOR_KEYS, FACTOR_KEYS[::-1]):
            empty = [zeros[factor, key, *leaf] for key in SPECTRUM_KEYS]
            candidates = (
                _resize_spectrum([stored[source, key, *leaf] for key in SPECTRUM_KEYS], empty)
                for source in (factor, other)
            )
            basis, eigenvalues, root_trace = next(filter(None, candidates), empty)
            arrays = zip(SPECTRUM_KEYS, (basis, eigenvalues, scale * root_trace), strict=True)
            migrated |= {(factor, key, *leaf): array for key, array in arrays}
    return migrated


def _resize_spectrum(spectrum: list[Any], empty: list[Any]) -> list[Any] | None:
    """Truncates or pads `spectrum` to the rank of `empty`; None if its vectors do not fit."""
    (basis, eigenvalues, root_trace), (new_basis, new_eigenvalues, _) = spectrum, empty
    if (basis.shape, eigenvalues.shape) == (new_basis.shape, new_eigenvalues.shape):
        return spectrum
    if basis.shape[1:] != new_basis.shape[1:] or not eigenvalues.ndim == new_eigenvalues.ndim == 1:
        return None
    leading = np.argsort(-eigenvalues)[: len(new_eigenvalues)]
    new_basis, new_eigenvalues = new_basis.copy(), new_eigenvalues.copy()
    new_basis[: len(leading)] = basis[leading]
    new_eigenvalues[: len(leading)] = eigenvalues[leading]
    return [new_basis, new_eigenvalues, root_trace]


def _migrate_covariances(stored: Arrays, zeros: Arrays) -> Arrays:
    """Resets the covariances of each leaf whose block axes have changed."""
    migrated = dict(stored)
    for path in stored.keys() & zeros.keys():
        actual, expected = stored[path], zeros[path]
        if path[0] == "basis" and actual.shape != expected.shape and actual.size == expected.size:
            migrated |= {(key, *path[1:]): zeros[key, *path[1:]] for key in COVARIANCE_KEYS}
    return migrated


def _make_mismatch_error(path: Path, expected: Any, actual: Any) -> ValueError:
    return ValueError(
        f"stored is a checkpoint of another optimizer or model: expected shape {expected} at "
        f"'{'/'.join(path)}', got {actual}. A schedule counts as part of an optimizer"
    )


def _get_names(key_path: Any) -> Path:
    """Drops the `value` key of Flax's boxes, which only some serializers store."""
    names = [jax.tree_util.keystr((key,), simple=True) for key in key_path]
    while names and names[-1] == "value":
        names.pop()
    return tuple(names)


def _flatten_by_path(tree: Tree) -> Arrays:
    return {_get_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _pop_prefix(arrays: Arrays, prefix: Path) -> Arrays:
    """Removes the arrays under `prefix`, and returns them with paths relative to it."""
    paths = [path for path in arrays if path[: len(prefix)] == prefix]
    return {path[len(prefix) :]: arrays.pop(path) for path in paths}


def _add_prefix(prefix: Path, arrays: Arrays) -> Arrays:
    return {prefix + path: array for path, array in arrays.items()}


def _convert_like(array: Any, target: Any) -> jax.Array:
    has_sharding = isinstance(target, jax.ShapeDtypeStruct) or getattr(target, "committed", False)
    array = jnp.asarray(array, jnp.result_type(target))  # a `TrainState` starts with a Python 0
    return jax.device_put(array, target.sharding if has_sharding else None)
