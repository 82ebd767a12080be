"""Replacing attributes on Lightning's objects, and putting them back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

_ABSENT = object()


class Patches:
    """Changes to instances, never to classes, so that another Trainer in the process is unaffected."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def set(self, target: object, name: str, value: Any) -> None:
        """Give `target` its own `name`. Raises AttributeError if Lightning no longer has that name."""
        getattr(target, name)
        own = vars(target)
        before = own.get(name, _ABSENT)
        own[name] = value
        if before is _ABSENT:
            self.defer(own.pop, name, None)
        else:
            self.defer(own.__setitem__, name, before)

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of a method to `wrapper`, which gets the original method as its first argument."""
        self.set(target, name, partial(wrapper, getattr(target, name)))

    def defer(self, undo: Callable[..., Any], *args: Any) -> None:
        """Have `undo(*args)` called along with the other reversals."""
        self._undo.callback(undo, *args)

    def undo(self) -> None:
        """Reverse every change, the last first."""
        self._undo.close()
