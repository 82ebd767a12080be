"""Noticing the hooks that give weights new random values, which differ by rank since the random streams do."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from lightning_lockstep.data import randomness
from lightning_lockstep.gradients.drift import checksums

# After this many draws that changed no weight, a hook is taken to draw for something else, such as augmentation.
_HARMLESS_DRAWS = 3

Parameters = Mapping[str, torch.Tensor]


class Redraw(NamedTuple):
    """A hook drew random numbers, and changed a parameter for certain or may have."""

    hook: str
    is_certain: bool
    precedes_step: bool


class _Watch(NamedTuple):
    hook: str
    precedes_step: bool
    is_thorough: bool
    random_state: object
    marks: dict[str, int]


class Redraws:
    """What this rank's hooks have done. Nothing here communicates.

    A thorough watch compares checksums, at the cost of a pass over the weights and a wait for the device. The other
    kind reads version counters, which miss an edit through `.data`, so it suspects every parameter.
    """

    def __init__(self, device: torch.device, parameters: Callable[[bool], Parameters]) -> None:
        """`parameters(True)` also looks for those of new layers."""
        self._device, self._parameters = device, parameters
        self._open: list[_Watch] = []
        self._found: dict[str, Redraw] = {}
        self._draws: Counter[str] = Counter()
        self._editing_hooks: set[str] = set()

    @contextmanager
    def watching(self, hook: str, *, thorough: bool, precedes_step: bool = False) -> Iterator[None]:
        watch = _Watch(hook, precedes_step, thorough, randomness.fingerprint(self._device), self._marks(thorough))
        self._open.append(watch)
        try:
            yield
        finally:
            self._open.pop()
        self._look(watch)

    def has_found_any(self) -> bool:
        return bool(self._found)

    def take(self) -> dict[str, Redraw]:
        """What has been found since the last call, by the parameter's name."""
        for watch in self._open:  # a hook may save a checkpoint right after its edit
            self._look(watch)
        found, self._found = self._found, {}
        return found

    def confirm(self, hook: str) -> None:
        """This hook has made the replicas differ, so none of its draws is taken to be harmless."""
        self._editing_hooks.add(hook)

    def _look(self, watch: _Watch) -> None:
        if randomness.fingerprint(self._device) == watch.random_state:
            return
        self._draws[watch.hook] += 1
        may_edit = self._draws[watch.hook] <= _HARMLESS_DRAWS or watch.hook in self._editing_hooks
        marks = self._marks(watch.is_thorough)
        changed = [name for name, mark in marks.items() if watch.marks.get(name) != mark]
        if may_edit and not watch.is_thorough:
            self._found = dict.fromkeys(marks, Redraw(watch.hook, False, watch.precedes_step)) | self._found
        self._found |= dict.fromkeys(changed, Redraw(watch.hook, True, watch.precedes_step))

    def _marks(self, thorough: bool) -> dict[str, int]:
        parameters = self._parameters(thorough)
        if thorough:
            return dict(zip(parameters, checksums(list(parameters.values())), strict=True))
        return {name: parameter._version for name, parameter in parameters.items()}
