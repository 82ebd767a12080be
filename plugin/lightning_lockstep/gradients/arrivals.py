"""Noticing which parameters have received a gradient."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle


class Arrivals:
    """The parameters that are kept equal across ranks, each with a hook that reports its gradient's arrival.

    Frozen parameters are hooked too, since `requires_grad` can change at any step. Flags about all parameters are
    bytes with one entry each, which are cheap to send and to compare.

    Attributes:
        index_of: A parameter's place in `parameters` and `names`, by its `id`.
        unreduced: Flags the parameters that have received a gradient since the last round.
    """

    def __init__(self, listener: Callable[[int], None]) -> None:
        self.names: list[str] = []
        self.parameters: list[torch.Tensor] = []
        self.index_of: dict[int, int] = {}
        self.unreduced = bytearray()
        self._listener = listener
        self._handles: list[RemovableHandle] = []

    def track(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Let go of the earlier parameters, and number these anew. `index_of` stays the same object."""
        unreduced = {identity for identity, index in self.index_of.items() if self.unreduced[index]}
        self.close()
        self.names, self.parameters = [], []
        self.index_of.clear()
        for name, parameter in parameters.items():
            if id(parameter) not in self.index_of and (parameter.is_floating_point() or parameter.is_complex()):
                self.index_of[id(parameter)] = len(self.parameters)
                self.names.append(name)
                self.parameters.append(parameter)
                self._handles.append(self._hook(len(self.parameters) - 1))
        self.unreduced = bytearray(identity in unreduced for identity in self.index_of)

    def renumbering(self, earlier: Sequence[torch.Tensor]) -> dict[int, int]:
        """Map old indices to new ones. `earlier` is what `parameters` was before the latest `track`."""
        return {old: self.index_of[id(p)] for old, p in enumerate(earlier) if id(p) in self.index_of}

    def trainable(self) -> bytes:
        return bytes([parameter.requires_grad for parameter in self.parameters])

    def reattach_hooks(self) -> None:
        """Call this before each step, since `Module.to` and `load_state_dict` may have swapped the parameters' tensors.

        A swap leaves the hooks on the Python object, where the new tensor does not see them until they are assigned.
        """
        for parameter in self.parameters:
            parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks

    def keep_hooks_last(self) -> None:
        """Move our hooks behind the user's. Those may edit `.grad`, and as under DDP such an edit must be averaged."""
        for index, parameter in enumerate(self.parameters):
            hooks = parameter._post_accumulate_grad_hooks
            if hooks and len(hooks) > 1 and next(reversed(hooks)) != self._handles[index].id:
                self._handles[index].remove()
                self._handles[index] = self._hook(index)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        for parameter in self.parameters:
            if not parameter._post_accumulate_grad_hooks:
                # After a swap, a later hook of the user's would join this empty dict and never run.
                parameter._post_accumulate_grad_hooks = None  # type: ignore[assignment]

    def arrived(self, index: int, _: torch.Tensor | None = None) -> None:
        self.unreduced[index] = 1
        self._listener(index)

    def _hook(self, index: int) -> RemovableHandle:
        parameter = self.parameters[index]
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        handle = parameter.register_post_accumulate_grad_hook(partial(self.arrived, index))
        parameter.requires_grad_(trainable)
        return handle


def union(flags: list[bytes]) -> bytes:
    """The flags that are set in any of the lists."""
    if flags.count(flags[0]) == len(flags):
        return flags[0]
    return bytes(map(any, zip(*flags, strict=True)))
