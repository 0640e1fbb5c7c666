"""scanpy's settings, accessors, seeds and recorded parameters."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# The arguments of `np.random.default_rng`.
type SeedLike = Any
# An accessor of `anndata.acc`, such as `A.obsm["X_pca"]`, or its string form, "obsm.X_pca".
type Accessor = Any

DEBUG_VERBOSITY = 4


class ScanpySettings(NamedTuple):
    n_pcs: int = 50
    n_jobs: int | None = None
    is_verbose: bool = False
    embedding_key: str | None = None  # None for `obsm["X_tsne"]` and `uns["tsne"]`


def get_settings() -> ScanpySettings:
    """Returns scanpy's settings. A program that has not imported scanpy has not changed them."""
    if (scanpy := sys.modules.get("scanpy")) is None:
        return ScanpySettings()
    settings = scanpy.settings
    key = settings.preset.tsne.key_added if hasattr(settings, "preset") else None  # from 1.13
    return ScanpySettings(
        settings.N_PCS, settings.n_jobs, settings.verbosity >= DEBUG_VERBOSITY, key
    )


def check_anndata(adata: object, name: str) -> None:
    if not hasattr(adata, "obsm"):
        raise TypeError(
            f"{name} must be an AnnData, got {type(adata).__name__}. For an array, use "
            "tsne_init.tsne and tsne_init.Placer"
        )


def parse_accessor(accessor: Accessor, name: str) -> tuple[str, str | None]:
    """Returns ("X", None), ("layers", key) or ("obsm", key)."""
    if isinstance(accessor, str):  # parsed here, because anndata 0.12 has no `acc`
        attribute, _, key = accessor.partition(".")
        parts = [attribute, key] if key else [accessor]
    elif type(accessor).__module__.startswith("anndata.acc"):
        parts = sys.modules["anndata.acc"].A.to_json(accessor)
    else:
        parts = []
    match parts:
        case ["X"] | ["layers", None]:
            return "X", None
        case ["layers" | "obsm" as attribute, str(key)]:
            return attribute, key
    raise TypeError(
        f"{name} must be 'X', 'layers.<key>', 'obsm.<key>' or such an accessor of anndata.acc, "
        f"got {accessor!r}"
    )


def resolve_output_key(out: Accessor | bool, key_added: str | None) -> str | None:
    """Returns the key for both `obsm` and `uns`, or None for "X_tsne" and "tsne"."""
    if isinstance(out, bool):
        return key_added or get_settings().embedding_key
    if key_added is not None:
        raise TypeError(f"pass out or key_added, not both, got {out!r} and {key_added!r}")
    attribute, key = parse_accessor(out, "out")
    if attribute != "obsm":
        raise TypeError(f"out must be a bool or an entry of obsm, such as 'obsm.tsne', got {out!r}")
    return key


def make_seed(source: SeedLike) -> int:
    """Returns an integer seed unchanged, or else draws one; for None, from NumPy's global state."""
    if isinstance(source, int | np.integer) and source < 2**63:
        return int(source)
    generator: Any = np.random if source is None else np.random.default_rng(source)
    return int.from_bytes(generator.bytes(3))


def read_params(adata: Any, key: str) -> dict[str, Any]:
    """Returns `adata.uns[key]["params"]`. Older files store each scalar as an array."""
    return {
        name: value.item()
        if isinstance(value, np.ndarray | np.generic) and value.size == 1
        else value
        for name, value in adata.uns.get(key, {}).get("params", {}).items()
    }


def encode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries that are not None, in types that an h5ad file can hold."""

    def encode_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return encode_params(value)
        if callable(value):
            return "callable"
        return value if np.isscalar(value) else np.asarray(value)

    return {name: encode_value(value) for name, value in params.items() if value is not None}
