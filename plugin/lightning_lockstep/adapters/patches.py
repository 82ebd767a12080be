"""Replacing attributes on Lightning's objects, and putting them back."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class _Wrapped:
    """A patched method. It pickles and copies as the original, so a copy of a model made mid-run is a plain one."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper = original, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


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
        self.set(target, name, _Wrapped(getattr(target, name), wrapper))

    def defer(self, undo: Callable[..., Any], *args: Any) -> None:
        """Have `undo(*args)` called along with the other reversals."""
        self._undo.callback(undo, *args)

    def undo(self) -> None:
        """Reverse every change, the last first."""
        self._undo.close()
