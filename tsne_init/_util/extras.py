"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this function requires {module}: install the `{extra}` extra, tonga-optax[{extra}]"
        ) from error
