"""The stored format of a `Placer`, for files and pickles. Every stored key is defined here.

Format 3 is a JSON-compatible description and a mapping of arrays. Format 2 lacks
"affinity_perplexity" and "late_exaggeration", and has "usual_remoteness" instead of
"mean_distances". Format 1 is a pickle of the attributes of release 0.1.0.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tsne_init._affinity.perplexity import count_neighbors
from tsne_init._forces.kernel import Kernel
from tsne_init._io import archive
from tsne_init._search.scaler import Scaler
from tsne_init._search.space import MetricSpace

VERSION = 3
FORMAT_1_PERPLEXITY = 5.0


class Reference(NamedTuple):
    """The state of a `Placer`.

    Attributes:
      space: The reference samples; without features for precomputed distances.
      embedding: (n_reference, n_components).
      kernel: The kernel of the embedding.
      perplexity: Of the weights of a new sample.
      column_names: Of the reference, if it was a table.
      mean_distances: (n_reference, k), for precomputed distances only. Column j is each sample's
        mean distance to its nearest j + 1 neighbors, and is not finite where that is unknown.
      affinity_perplexity: Of the P that the embedding was fitted to, if known.
      late_exaggeration: Of that fit.
    """

    space: MetricSpace
    embedding: np.ndarray
    kernel: Kernel
    perplexity: float
    column_names: list | None = None
    mean_distances: np.ndarray | None = None
    affinity_perplexity: float | list[float] | None = None
    late_exaggeration: float = 1.0


def encode_reference(reference: Reference) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the description and the arrays, some of which may be None."""
    space, scaler, points = reference.space, reference.space.scaler, reference.space.points
    description = {
        "format_version": VERSION,
        "metric": space.metric,
        "metric_params": space.metric_params,
        "shape": points.shape,
        "reach": scaler and scaler.max_abs_deviation,
        "kernel": (reference.kernel.width, reference.kernel.power),
        "perplexity": reference.perplexity,
        "columns": reference.column_names,
        "affinity_perplexity": reference.affinity_perplexity,
        "late_exaggeration": reference.late_exaggeration,
    }
    arrays = {
        "embedding": reference.embedding,
        "centre": scaler.center if scaler else None,
        "mean_distances": reference.mean_distances,
    }
    if space.is_sparse:
        arrays |= {"data": points.data, "indices": points.indices, "indptr": points.indptr}
    else:
        arrays["points"] = points
    return description, arrays


def decode_reference(description: dict[str, Any], arrays: Mapping[str, Any]) -> Reference:
    """Reads formats 2 and 3."""
    if description["format_version"] > VERSION:
        raise archive.make_version_error("this pickle", description["format_version"], VERSION)
    if (points := arrays.get("points")) is None:
        csr_arrays = arrays["data"], arrays["indices"], arrays["indptr"]
        points = sparse.csr_array(csr_arrays, description["shape"])
        points.check_format()
    scaler = description["reach"] and Scaler(arrays.get("centre"), description["reach"])
    metric_params = {
        name: np.array(value) if isinstance(value, list) else value
        for name, value in description["metric_params"].items()
    }
    column_names = description["columns"] and [
        tuple(name) if isinstance(name, list) else name for name in description["columns"]
    ]
    mean_distances = arrays.get("mean_distances")
    if (last_column := arrays.get("usual_remoteness")) is not None:
        k = count_neighbors([description["perplexity"]], len(last_column) - 1)
        mean_distances = np.pad(last_column[:, None], [(0, 0), (k - 1, 0)], constant_values=np.nan)
    width, power = description["kernel"]
    return Reference(
        space=MetricSpace(points, description["metric"], metric_params, scaler),
        embedding=arrays["embedding"],
        kernel=Kernel(width=width, power=power),
        perplexity=description["perplexity"],
        column_names=column_names,
        mean_distances=mean_distances,
        affinity_perplexity=description.get("affinity_perplexity"),
        late_exaggeration=description.get("late_exaggeration", 1.0),
    )


def decode_format_1(state: dict[str, Any]) -> Reference:
    """Reads a pickled `__dict__`, whose private objects come from `legacy_modules`."""
    embedding, kernel = state["_embedding"], Kernel.from_options(state["_dof"], None)
    space = MetricSpace(np.empty((len(embedding), 0)), "precomputed", {})
    if state["_index"] is not None:
        stored, scaler = vars(vars(state["_index"])["space"]), None
        if scaling := stored["_standardize"] and vars(stored["_standardize"]):
            scaler = Scaler(
                scaling.get("centre"), float(scaling.get("reach") or scaling["largest"])
            )
        space = MetricSpace(stored["points"], stored["metric"], stored["metric_params"], scaler)
    return Reference(space, embedding, kernel, FORMAT_1_PERPLEXITY, state.get("_columns"))


def check_serializable(description: dict[str, Any]) -> None:
    try:
        json.dumps(description, default=lambda value: value.tolist())
    except AttributeError:
        raise ValueError(
            "a file cannot hold a callable metric, or column names other than strings and "
            "numbers; pickle this Placer instead"
        ) from None
