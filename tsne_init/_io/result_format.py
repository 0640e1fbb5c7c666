"""The file format of a `TSNEResult`. Every stored key is written out here.

Format 1 lacks the plan, the source, the recall, `fixed`, the frames and two settings. The keys
"converged" and "measurement" are optional in format 2.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tsne_init._affinity.affinities import Affinities
from tsne_init._io import archive

FORMAT_VERSION = 2
# Each maps a stored key to an attribute.
SETTINGS_KEYS = {
    "learning_rate": "learning_rate",
    "early_exaggeration": "early_exaggeration",
    "exaggeration_iter": "exaggeration_iter",
    "late_exaggeration": "late_exaggeration",
    "dof": "dof",
    "method": "method",
    "own_optimizer": "has_custom_optimizer",
    "alpha": "alpha",
    "from_layout": "is_preoptimized",
}
PLAN_KEYS = {
    "search": "search",
    "grids": "grids",
    "kept_mass": "kept_mass",
    "renumbers": "renumbers",
    "reuses_repulsion": "reuses_repulsion",
    "coarsens": "coarsens",
    "rows": "rows",
    "on_cpu": "on_cpu",
}


def encode_fields(instance: object, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def decode_fields(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {attribute: stored[key] for key, attribute in keys.items() if key in stored}


def write_result(path: str | os.PathLike, result: Any) -> None:
    p, frames = result.affinities, result.frames or {}
    description = {
        "format_version": FORMAT_VERSION,
        "kl_divergence": result.kl_divergence,
        "n_iter": result.n_iter,
        "converged": result.converged,
        "measurement": result._measurement,
        "kl_history": list(result.kl_history.items()),
        "restart_kls": result.restart_kls,
        "settings": encode_fields(result.settings, SETTINGS_KEYS),
        "state_arrays": len(result._state),
        "source": result.source,
        "plan": result.plan and encode_fields(result.plan, PLAN_KEYS),
        "frames": list(frames),
    }
    arrays = {
        "embedding": result.embedding,
        "fixed": result.fixed,
        "p_weights": p.weights,
        "p_columns": p.columns,
        "p_rows": p.rows,
        "p_recall": p.recall,
        **{f"state_{index}": array for index, array in enumerate(result._state)},
        **{f"frame_{iteration}": array for iteration, array in frames.items()},
    }
    archive.write_archive(path, description, arrays)


def read_result[T](
    path: str | os.PathLike, result_class: Callable[..., T], settings_class: type, plan_class: type
) -> T:
    """Reads a result. The classes are arguments because they belong to a higher layer."""

    def decode_result(description: dict[str, Any], arrays: Mapping[str, Any]) -> T:
        embedding, source = arrays["embedding"], description.get("source", {})
        if plan := description.get("plan"):
            plan = plan_class(**decode_fields(plan | {"grids": tuple(plan["grids"])}, PLAN_KEYS))
        measurement = description.get("measurement")
        return result_class(
            embedding=embedding,
            kl_divergence=description["kl_divergence"],
            n_iter=description["n_iter"],
            converged=description.get("converged"),
            _measurement=measurement and tuple(measurement),
            kl_history=dict(description["kl_history"]),
            restart_kls=tuple(description["restart_kls"]),
            affinities=_decode_affinities(arrays, len(embedding), source),
            settings=settings_class(**decode_fields(description["settings"], SETTINGS_KEYS)),
            _state=[arrays[f"state_{index}"] for index in range(description["state_arrays"])],
            source=source,
            plan=plan,
            fixed=arrays.get("fixed"),
            frames={t: arrays[f"frame_{t}"] for t in description.get("frames", ())},
        )

    return archive.read_archive(path, "t-SNE result", FORMAT_VERSION, decode_result)


def _decode_affinities(arrays: Mapping[str, Any], n: int, source: dict[str, Any]) -> Affinities:
    weights, recall = arrays["p_weights"], arrays.get("p_recall")
    if "p_rows" not in arrays and weights.shape == (n, n):
        return Affinities(n, weights, recall=recall, source=source)
    columns, rows = arrays["p_columns"], arrays["p_rows"]
    if not all(0 <= indices.min() <= indices.max() < n for indices in (columns, rows)):
        raise ValueError(f"the indices of P must be in [0, {n})")
    return Affinities(n, weights, columns, rows, recall, source)
