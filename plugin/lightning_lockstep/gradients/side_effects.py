"""Passing on what a step did to the model, to the ranks that had no samples and sat it out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients.drift import checksums

_NAME = "the end of training_step"
Place = tuple[str, str]


class SideEffects:
    """A step may do more than compute a loss: move a teacher's weights, say, or advance an annealing counter.

    Parameters that it edits are copied. So is a number among the modules' attributes if all ranks had one value before
    and the working ranks have one value after, unless it was seen to count samples, which are each rank's own.
    """

    def __init__(self, agreement: Agreement, module: nn.Module) -> None:
        self._agreement, self._module = agreement, module
        self._count_samples: set[Place] = set()
        self._has_learnt = False
        self._numbers_before: dict[Place, Any] | None = None
        self._checksums_before: list[int] = []

    def before_step(self, counts: list[int], parameters: Sequence[torch.Tensor]) -> None:
        idle = 0 in counts
        self._numbers_before = self._numbers() if idle or not self._has_learnt else None
        self._checksums_before = checksums(_filled(parameters)) if idle else []

    @torch.no_grad()
    def after_step(self, counts: list[int], parameters: Sequence[torch.Tensor], sat_out: bool) -> None:
        """All ranks call this."""
        before, count = self._numbers_before, counts[self._agreement.rank]
        if before is None:
            return
        after = self._numbers()
        changes = {place: value for place, value in after.items() if before.get(place) != value}
        self._has_learnt = self._has_learnt or count > 0
        if count > 1:
            self._count_samples.update(place for place in changes if changes[place] - before.get(place, 0) == count)
        if 0 not in counts:
            return
        changes = {
            place: (before.get(place), new) for place, new in changes.items() if place not in self._count_samples
        }
        parameters, edited = _filled(parameters), {}
        if self._agreement.rank == counts.index(max(counts)):
            pairs = enumerate(zip(self._checksums_before, checksums(parameters), strict=True))
            edited = {index: parameters[index] for index, (old, new) in pairs if old != new}
        everyone = self._agreement.gather_objects(_NAME, (changes, edited))
        if not sat_out:
            return
        workers = [theirs for theirs, count in zip(everyone, counts, strict=True) if count]
        for (path, name), (old, new) in workers[0][0].items():
            if before.get((path, name)) == old and all(theirs.get((path, name)) == (old, new) for theirs, _ in workers):
                setattr(self._module.get_submodule(path), name, new)
        for _, edited in workers:
            for index, values in edited.items():
                parameters[index].copy_(values)

    def _numbers(self) -> dict[Place, Any]:
        return {
            (path, name): value
            for path, owner in self._module.named_modules()
            if not isinstance(owner, Metric)
            for name, value in vars(owner).items()
            if type(value) in (int, float, bool)
        }


def _filled(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter for parameter in parameters if parameter.numel()]
