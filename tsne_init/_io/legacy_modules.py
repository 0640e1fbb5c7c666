"""Stub modules for the private module names that appear in pickles of format 1."""

import sys
import types

LEGACY_MODULE_NAMES = (
    "_affinities", "_cells", "_compare", "_estimator", "_inputs", "_neighbors", "_placement",
    "_result", "_settings", "_space",
)  # fmt: skip


class _LegacyObject:
    """Receives the attributes of an instance of a private class that no longer exists."""


def register_legacy_modules(settings_class: type) -> None:
    """Adds the stubs to `sys.modules`. They resolve a public class name to the current class."""

    def resolve_class(name: str) -> type:
        if not name.lstrip("_")[:1].isupper():
            raise AttributeError(name)
        if name == "Settings":
            return settings_class
        return getattr(sys.modules["tsne_init"], name, _LegacyObject)

    for name in LEGACY_MODULE_NAMES:
        module = sys.modules[f"tsne_init.{name}"] = types.ModuleType(f"tsne_init.{name}")
        module.__getattr__ = resolve_class  # type: ignore[method-assign]
