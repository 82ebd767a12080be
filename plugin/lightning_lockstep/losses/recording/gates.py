"""Seeing the calls of a module.

A forward hook would do that too, but it would turn the module's fused path off, and be copied with the module.
"""

from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import nn

from lightning_lockstep.compiler import keep_from_compiler

_CALL = "_compiled_call_impl"  # Torch calls this in the place of a module's hooks and `forward`.
_HIDDEN_FROM_SCRIPT = "__jit_ignored_attributes__"


class Listener(Protocol):
    """If `enter` returns anything but None, `leave` gets that when the call returns, or `abandon` if it raises."""

    def enter(self, gate: "Gate", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def leave(self, visit: Any, returned: Any) -> None: ...

    def abandon(self, visit: Any) -> None: ...


class Gate:
    """Intercepts the calls of one module, from when it is made until it is removed.

    Attributes:
        known: What the listener has learnt of the module's outputs, for each kind of inputs.
        is_needed: The module has been called outside any skipped one, so its gate must stay.
    """

    def __init__(self, listener: Listener, module: nn.Module) -> None:
        self.module = module
        self.known: dict[Hashable, Any] = {}
        self.is_needed = False
        self._listener = listener
        own = vars(module)
        self._replaced = {name: own[name] for name in (_CALL, _HIDDEN_FROM_SCRIPT) if name in own}
        own[_CALL] = self
        own[_HIDDEN_FROM_SCRIPT] = [*getattr(type(module), _HIDDEN_FROM_SCRIPT, ()), _CALL, _HIDDEN_FROM_SCRIPT]

    @staticmethod
    def of(module: nn.Module) -> "Gate | None":
        gate = vars(module).get(_CALL)
        return gate if isinstance(gate, Gate) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self._replaced.get(_CALL) or self.module._call_impl
        visit = None if torch.compiler.is_dynamo_compiling() else self._listener.enter(self, args, kwargs)
        if visit is None:
            return run(*args, **kwargs)
        try:
            returned = run(*args, **kwargs)
        except BaseException:
            self._listener.abandon(visit)
            raise
        self._listener.leave(visit, returned)
        return returned

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has no gate."""
        return type(None), ()

    def remove(self) -> None:
        own = vars(self.module)
        if own.get(_CALL) is self:
            del own[_CALL], own[_HIDDEN_FROM_SCRIPT]
            own.update(self._replaced)


keep_from_compiler(Gate.__call__, with_callees=False)
