"""Making the caller's code findable in a rank: its `__main__`, its cells' source, and modules loaded by path."""

import importlib.util
import linecache
import sys
import types
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any, Self


@dataclass
class Modules:
    main_file: str | None
    main_name: str | None
    files: dict[str, str]
    cells: dict[str, Any]

    @classmethod
    def capture(cls) -> Self:
        installed = (sys.prefix, sys.base_prefix)
        files = {}
        for name, module in list(sys.modules.items()):
            # Not getattr, which would wake lazy modules.
            file = object.__getattribute__(module, "__dict__").get("__file__") if _is_module(module) else None
            if isinstance(file, str) and file.endswith(".py") and not file.startswith(installed):
                files[name] = file
        main = sys.modules["__main__"]
        # Source without a file has no modification time.
        cells = {name: entry for name, entry in linecache.cache.copy().items() if len(entry) == 4 and entry[1] is None}
        spec = getattr(main, "__spec__", None)
        return cls(getattr(main, "__file__", None), spec and spec.name, files, cells)

    def restore(self) -> None:
        # DataLoader workers that are spawned import the script by these, as they do in the caller.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        if self.main_file:
            main.__file__ = self.main_file
        if self.main_name:
            main.__spec__ = ModuleSpec(self.main_name, None)
        linecache.cache.update(self.cells)
        sys.meta_path.append(_ByPath(self.files))


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


class _ByPath:
    """The last finder to be asked, for modules that the caller loaded from outside `sys.path`."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._files:
            return importlib.util.spec_from_file_location(name, self._files[name])
        if any(known.startswith(f"{name}.") for known in self._files):
            return ModuleSpec(name, None, is_package=True)
        return None


def in_main(definitions: list[Any]) -> list[tuple[str, Any]]:
    """The names under which the caller's `__main__` holds these classes and functions."""
    main = vars(sys.modules["__main__"])
    return [(item.__qualname__, item) for item in definitions if _follow(main, item.__qualname__) is item]


def _follow(namespace: dict[str, Any], qualified_name: str) -> Any:
    first, *rest = qualified_name.split(".")
    found = namespace.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found


def bind_to_main(named: list[tuple[str, Any]]) -> None:
    """Give definitions their names back, since plain `pickle` sends a class as its name."""
    for qualified_name, item in sorted(named, key=lambda pair: pair[0].count(".")):
        item.__qualname__ = qualified_name  # cloudpickle keeps only the last part of a class's
        *outer, last = qualified_name.split(".")
        holder: Any = sys.modules["__main__"]
        for name in outer:
            if not hasattr(holder, name):
                setattr(holder, name, types.SimpleNamespace())
            holder = getattr(holder, name)
        if not hasattr(holder, last):
            setattr(holder, last, item)
