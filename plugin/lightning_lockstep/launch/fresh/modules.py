"""Making the caller's code findable in a rank: its `__main__`, its cells' source, and modules loaded by path.

`cloudpickle.register_pickle_by_value` cannot take the place of importing. With a module sent in that way from outside
`sys.path`, as `torch.hub` loads them, the receiver could not pickle its objects, nor unpickle those that plain `pickle`
had sent, nor import it inside a function. So ranks import from disk, and the caller warns of edits that it has missed.

An edit is noticed by the file's time, so even one to a comment counts. Only a .pyc file tells of one that was made
before the first call, and where Python writes none, that edit is missed.
"""

import importlib.util
import linecache
import os
import sys
import types
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any, Self

import psutil

from lightning_lockstep.errors import LockstepWarning

# Each module's spec, which a reload replaces, and the time at which it was loaded, as near as is known.
_load_times: dict[str, tuple[ModuleSpec | None, float]] = {}


@dataclass
class Modules:
    main_file: str | None
    main_name: str | None
    files: dict[str, str]
    cells: dict[str, Any]

    @classmethod
    def capture(cls) -> Self:
        files = {name: file for name, module in list(sys.modules.items()) if (file := _own_source(module))}
        main = sys.modules["__main__"]
        # A notebook's cells are the entries without a modification time.
        cells = {name: entry for name, entry in linecache.cache.copy().items() if len(entry) == 4 and entry[1] is None}
        spec = getattr(main, "__spec__", None)
        return cls(getattr(main, "__file__", None), spec and spec.name, files, cells)

    def restore(self) -> None:
        # A spawned DataLoader worker imports the script by `__main__`'s file or name, as it does in the caller.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        if self.main_file:
            main.__file__ = self.main_file
        if self.main_name:
            main.__spec__ = ModuleSpec(self.main_name, None)
        linecache.cache.update(self.cells)
        sys.meta_path.append(_PathFinder(self.files))


def _own_source(module: object) -> str | None:
    """The file of a module that is the user's and not an installed library's."""
    if not issubclass(type(module), types.ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")  # getattr would wake a lazy module
    installed = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
    return file if isinstance(file, str) and file.endswith(".py") and not file.startswith(installed) else None


def warn_of_edits(definitions: list[Any]) -> None:
    """Warn if a class or function that is sent has been edited on disk, where the ranks import it from."""
    classes = [base for item in definitions if isinstance(item, type) for base in item.__mro__]
    for name in {item.__module__ for item in (*definitions, *classes)} - {"__main__"}:
        module = sys.modules.get(name)
        if (file := _own_source(module)) and _was_edited(module, file):
            warnings.warn(
                f"{file} has been edited since this process imported it, so rank 0 runs the old code "
                f"and the other ranks the new. Call importlib.reload({name}) and build the objects again, or restart.",
                LockstepWarning,
                stacklevel=2,
            )


def _was_edited(module: Any, file: str) -> bool:
    """Whether the file is newer than the module's import.

    Python keeps no time of import, so that of the .pyc file serves. It is noted once, since a rank rewrites that file.
    """
    with suppress(OSError):  # if the file is gone, the ranks' import reports it
        modified_at = os.path.getmtime(file)
        spec = module.__spec__
        if module.__name__ not in _load_times or _load_times[module.__name__][0] is not spec:
            cached = spec and not sys.dont_write_bytecode and spec.cached
            compiled_at = os.path.getmtime(cached) if cached and os.path.exists(cached) else modified_at
            _load_times[module.__name__] = spec, max(compiled_at, psutil.Process().create_time())
        return modified_at > _load_times[module.__name__][1]
    return False


class _PathFinder:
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
    own = [item for item in definitions if item.__module__ == "__main__"]
    return [(item.__qualname__, item) for item in own if _look_up(main, item.__qualname__) is item]


def _look_up(namespace: dict[str, Any], qualified_name: str) -> Any:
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
