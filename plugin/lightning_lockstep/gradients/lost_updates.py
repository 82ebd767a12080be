"""Telling the user when syncing buffers throws away what a rank has written to one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.health.notices import Notices

FIRST_BATCHES = 3


def mention_batch_norm(notices: Notices) -> None:
    notices.once(
        "batch norm",
        "BatchNorm sees only each rank's samples, as under ddp. For one process's result, pass sync_batchnorm=True.",
    )


class LostUpdates:
    """Each rank notes its lost updates as they happen. They are read and reported only where the host may wait."""

    def __init__(self, module: nn.Module, notices: Notices) -> None:
        self._module, self._notices = module, notices
        self._told: set[str] = set()
        self._findings: dict[str, bool | torch.Tensor] = {}
        self._batches = 0
        # Each buffer's identity and version, or None once it has been seen to change.
        self._marks: dict[str, tuple[int, int] | None] = {}

    def is_unreported(self, name: str) -> bool:
        return name not in self._told

    def note(self, name: str) -> None:
        self._findings[name] = True

    @contextmanager
    def watching(self, buffers: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Around a sync of buffers that are too costly to compare after every batch.

        All are compared in the first batches after `look_again`, and later each on its first change.
        """
        self._batches += 1
        own = {name: _bytes(buffer) for name, buffer in buffers.items() if self._is_due(name, buffer)}
        yield
        for name, before in own.items():
            self._findings[name] = (_bytes(buffers[name]) != before).any() | self._findings.get(name, False)

    def look_again(self) -> None:
        """Have `watching` compare all buffers in the next few batches."""
        self._batches = 0

    def take(self) -> list[str]:
        """The buffers of which this rank has lost an update since the last call. The host may wait for the device."""
        findings, self._findings = self._findings, {}
        return [name for name, was_lost in findings.items() if was_lost]

    def tell(self, everyone: Sequence[Sequence[str]]) -> None:
        """All ranks call this with what each has taken."""
        names = [
            name for name in dict.fromkeys(name for theirs in everyone for name in theirs) if self.is_unreported(name)
        ]
        if not names:
            return
        self._told.update(names)
        statistics = {
            f"{path}.{name}"
            for path, layer in self._module.named_modules()
            if isinstance(layer, _BatchNorm)
            for name in ("running_mean", "running_var", "num_batches_tracked")
        }
        if not statistics.isdisjoint(names):
            self._told |= statistics
            mention_batch_norm(self._notices)
        if others := [name for name in names if name not in statistics]:
            listed = ", ".join(map(repr, others[:5])) + (f" and {len(others) - 5} more" if len(others) > 5 else "")
            self._notices.once(
                ("lost buffer", others[0]),
                f"The ranks wrote different values to the buffer{'s' * (len(others) > 1)} {listed}. After each batch "
                "all take rank 0's, as under ddp, so the other ranks' updates are thrown away. Update it from all "
                "ranks' samples, with `lightning_lockstep.gather` or an all-reduce, or list it in "
                "`_ddp_params_and_buffers_to_ignore` if each rank is to keep its own.",
            )

    def _is_due(self, name: str, buffer: torch.Tensor) -> bool:
        if name in self._told or buffer.layout is not torch.strided or buffer.is_meta:
            return False
        mark = (id(buffer), 0 if buffer.is_inference() else buffer._version)
        if self._batches <= FIRST_BATCHES or name not in self._marks:
            self._marks[name] = mark
            return True
        if self._marks[name] in (mark, None):
            return False
        self._marks[name] = None
        return True


def _bytes(buffer: torch.Tensor) -> torch.Tensor:
    """A copy of the bits, so that NaN equals itself."""
    return buffer.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
