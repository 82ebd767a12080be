"""Changing Lightning's objects for the length of one call: by a subclass, or by replacing an attribute."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, SupportsIndex, cast

from lightning_lockstep.adapters.namespaces import combine, combine_beneath

_ABSENT = object()


class Wrapped:
    """A patched method. It pickles and copies as the original, so a copy of a model made mid-run is a plain one."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.original = original
        self._wrapper = wrapper
        # Lightning's `is_overridden` looks through one wrapper only, and then expects a function.
        self.__wrapped__ = getattr(original, "__wrapped__", original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)


class Subclass:
    """The base of our subclasses of Lightning's loops and connectors, which `Patches.subclass` puts in place.

    They are mixins, because each of Lightning's two namespaces has its own classes. One that is pickled or copied in
    the middle of a call, along with the Trainer, becomes Lightning's own again.
    """

    # Set this if a method of the mixin does not call Lightning's. The mixin then goes beneath a subclass of the user's,
    # whose own version of that method would otherwise never run.
    replaces_a_method = False

    _plain_class: type
    _own_attributes: set[str]

    def attach(self, *args: Any, **kwargs: Any) -> None:
        """Takes the place of `__init__`, and must set every attribute that the subclass adds."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = cast(dict[str, Any], self.__getstate__())
        state = {name: value for name, value in state.items() if name not in self._own_attributes}
        items = iter(self.items()) if isinstance(self, dict) else None
        new = dict.__new__ if isinstance(self, dict) else object.__new__
        return new, (self._plain_class,), state, None, items


class Patches:
    """Changes to instances, never to classes, so that another Trainer in the process is unaffected.

    `Cursor` and `without_running_code` also replace a function in one of Lightning's modules, for the whole process.
    """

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
        self.set(target, name, Wrapped(getattr(target, name), wrapper))

    def subclass(self, target: Any, mixin: type[Subclass], *args: Any) -> None:
        """Make `target` an instance of `mixin` and its present class, and `attach` it to `args`.

        The object stays the same, since the Trainer is using it already and checkpoints hold its state.
        """
        plain, before = type(target), set(vars(target))
        target.__class__ = combine_beneath(mixin, plain) if mixin.replaces_a_method else combine(mixin, plain)
        self.defer(setattr, target, "__class__", plain)
        target._plain_class = plain
        target._own_attributes = added = set()
        target.attach(*args)
        added.update(vars(target).keys() - before)
        for name in added:
            self.defer(vars(target).pop, name)

    def defer(self, undo: Callable[..., Any], *args: Any) -> None:
        """Have `undo(*args)` called along with the other reversals."""
        self._undo.callback(undo, *args)

    def undo(self) -> None:
        """Reverse every change, the last first."""
        self._undo.close()
