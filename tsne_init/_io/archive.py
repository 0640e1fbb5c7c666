"""NumPy archives with a JSON description, read and written without pickle."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tsne_init._util import inputs

READ_ERRORS = (ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError, zipfile.BadZipFile)


def write_archive(
    path: str | os.PathLike, description: dict[str, Any], arrays: dict[str, Any]
) -> None:
    """Atomically replaces `path`, keeping its permissions. Arrays that are None are omitted."""
    arrays = {name: array for name, array in arrays.items() if array is not None}
    arrays["description"] = json.dumps(description, default=_encode_json_value)
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read_archive[T](
    path: str | os.PathLike,
    type_name: str,
    max_version: int,
    build: Callable[[dict[str, Any], Mapping[str, np.ndarray]], T],
) -> T:
    """Returns `build(description, arrays)` if the format version is at most `max_version`."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:  # type: ignore[arg-type]
                if corrupt_member := archive.zip.testzip():  # type: ignore[union-attr]
                    raise ValueError(f"the checksum of {corrupt_member} is wrong")
                description = json.loads(archive["description"].item())
                if (version := description["format_version"]) <= max_version:
                    return build(description, archive)
        except READ_ERRORS as error:
            raise ValueError(f"{path} is damaged, or not a saved {type_name}: {error}") from error
    raise make_version_error(f"{path} is not a saved {type_name}, or", version, max_version)


def make_version_error(source: object, version: int, max_version: int) -> ValueError:
    return ValueError(
        f"{source} has format version {version}, and this release reads up to {max_version}: "
        "upgrade tonga-optax"
    )


def _encode_json_value(value: Any) -> object:
    """Encodes an array as a list, and anything else, such as a function or a PRNG key, as None."""
    return value.tolist() if hasattr(value, "tolist") and not inputs.is_prng_key(value) else None
