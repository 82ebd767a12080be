"""Giving all ranks one rank's buffers before each step, as DDP does."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import copy_all
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import MOST_NUMBERS, Field, Parts
from lightning_lockstep.gradients import replication
from lightning_lockstep.gradients.lost_updates import FIRST_BATCHES, LostUpdates
from lightning_lockstep.health.notices import Notices

_WORD_BYTES = 4  # a record's float64 holds 32 bits exactly
_ALIGNMENT_BYTES = 16


class BufferSync:
    """Buffers ride in the record that ends a batch, unless they are large or on an accelerator.

    The ranks agree on which buffers they have in common whenever any rank's have changed their names, shapes or dtypes.
    One whose shape differs by rank is a cache that grew, and is left alone.
    """

    def __init__(self, agreement: Agreement, module: nn.Module, notices: Notices) -> None:
        self._agreement, self._module = agreement, module
        self._lost = LostUpdates(module, notices)
        self._batches = 0
        self._ignored = replication.ignored_names(module)
        self._find_tables()
        self._description: list[Any] = []
        self._common: list[str] = []
        self._field: Field | None = None
        self._words = np.zeros(0, np.int32)
        # For each word: which of the common buffers it belongs to, and whether that one is in no warning yet.
        self._buffer_of_word, self._unreported = np.zeros(0, np.int32), np.zeros(0, bool)
        self._views: list[torch.Tensor] = []
        self._in_hand: list[torch.Tensor] = []

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: buffer
            for prefix, table in self._tables
            if table
            for key, buffer in table.items()
            if buffer is not None and (name := prefix + key) not in self._ignored
        }

    @torch.no_grad()
    def sync(self, source: int) -> None:
        """All ranks call this between batches. It looks for new layers too, and has exchanges of its own."""
        self._agree(source, self._lost.take())
        self._lost.look_again()

    @torch.no_grad()
    def outgoing(self, source: int) -> tuple[bool, dict[Field, np.ndarray]]:
        """Whether this rank's buffers are no longer those agreed on, and what it puts in the record."""
        buffers = self.buffers()
        if _describe(buffers) != self._description:
            return True, {}
        self._in_hand = [buffers[name] for name in self._common]
        if self._field is None or self._agreement.rank != source:
            return False, {}
        copy_all(self._views, self._in_hand)
        return False, {self._field: self._words}

    @torch.no_grad()
    def incoming(self, source: int, any_changed: bool, parts: Parts, is_standing_in: bool) -> None:
        """All ranks call this with the record that `outgoing` went into."""
        buffers, self._in_hand = self._in_hand, []
        can_lose = self._agreement.rank != source and not is_standing_in
        if any_changed:
            with self._lost.watching(self.buffers() if can_lose else {}):
                self._agree(source, [])
        elif self._field is None:
            with self._lost.watching(dict(zip(self._common, buffers, strict=True)) if can_lose else {}):
                replication.broadcast(self._agreement, buffers, source, Phase.BUFFERS)
        elif self._agreement.rank != source:
            self._take_words(buffers, parts[self._field.name][0].value, can_lose)
        self._batches += 1
        if self._batches == FIRST_BATCHES:
            self._lost.tell(self._agreement.exchange(Phase.BUFFERS, self._lost.take()))

    def _agree(self, source: int, lost: list[str]) -> None:
        self._find_tables()
        buffers = self.buffers()
        self._description = _describe(buffers)
        everyone = self._agreement.exchange(Phase.BUFFERS, (self._description, lost))
        self._lost.tell([names for _, names in everyone])
        first, *others = (dict(description) for description, _ in everyone)
        self._common = [
            name
            for name, kind in first.items()
            if kind is not None and all(theirs.get(name) == kind for theirs in others)
        ]
        common = [buffers[name] for name in self._common]
        replication.broadcast(self._agreement, common, source, Phase.BUFFERS)
        self._lay_out(common)

    def _take_words(self, buffers: list[torch.Tensor], words: np.ndarray, can_lose: bool) -> None:
        if can_lose and self._unreported.any():
            copy_all(self._views, buffers)
            differs = self._words != words
            if not differs.any():
                return
            for index in np.unique(self._buffer_of_word[differs & self._unreported]):
                self._lost.note(self._common[index])
                self._unreported &= self._buffer_of_word != index
        self._words[:] = words
        replication.overwrite_all(buffers, self._views)

    def _lay_out(self, buffers: list[torch.Tensor]) -> None:
        sizes_bytes = [-(-buffer.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for buffer in buffers]
        *offsets, total_bytes = accumulate(sizes_bytes, initial=0)
        self._field, self._views = None, []
        if 0 < total_bytes // _WORD_BYTES < MOST_NUMBERS and self._agreement.world.device.type == "cpu":
            with torch.inference_mode(False):
                flat = torch.zeros(total_bytes, dtype=torch.uint8)
                self._views = [
                    flat[offset : offset + buffer.nbytes].view(buffer.dtype).view(buffer.shape)
                    for offset, buffer in zip(offsets, buffers, strict=True)
                ]
            self._words = flat.numpy().view(np.int32)
            self._buffer_of_word = np.repeat(
                np.arange(len(buffers), dtype=np.int32), np.array(sizes_bytes) // _WORD_BYTES
            )
            self._unreported = np.array([self._lost.is_unreported(name) for name in self._common])[self._buffer_of_word]
            self._field = Field("buffers", len(self._words))

    def _find_tables(self) -> None:
        """The tables are read anew after each batch, since modules add buffers and assign new tensors to them."""
        self._tables = [(f"{path}." if path else "", owner._buffers) for path, owner in self._module.named_modules()]


def _describe(buffers: dict[str, torch.Tensor]) -> list[Any]:
    return [
        (name, (buffer.shape, buffer.dtype) if buffer.layout is torch.strided and not buffer.is_meta else None)
        for name, buffer in buffers.items()
    ]


class BufferCopy:
    """A module's buffers as they are now. A step may write into them or replace them."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (owner, name, buffer)
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and not (buffer.is_meta or nn.parameter.is_lazy(buffer))
        ]
        self._values = [buffer.detach().clone() for _, _, buffer in self._places]

    def __len__(self) -> int:
        return len(self._places)

    def restore(self) -> None:
        for (owner, name, buffer), values in zip(self._places, self._values, strict=True):
            owner._buffers[name] = buffer if buffer.shape == values.shape else values.clone()
            replication.overwrite(owner._buffers[name], values)  # type: ignore[arg-type]
