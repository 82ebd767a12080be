"""Giving all ranks one rank's buffers before each step, as DDP does."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import copy_all, is_dense
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import MOST_NUMBERS, Field, Parts
from lightning_lockstep.gradients import replication

_WORD_BYTES = 4  # a record's float64 holds 32 bits exactly
_ALIGNMENT_BYTES = 16


class BufferSync:
    """Buffers ride in the record that ends a batch, unless they are large or on an accelerator.

    The ranks agree on which buffers they have in common whenever any rank's have changed their names, shapes or dtypes.
    One whose shape differs by rank is a cache that grew, and is left alone.
    """

    def __init__(self, agreement: Agreement, module: nn.Module) -> None:
        self._agreement, self._module = agreement, module
        self._ignored = replication.ignored_names(module)
        self._find_tables()
        self._description: list[Any] = []
        self._common: list[str] = []
        self._field: Field | None = None
        self._words = np.zeros(0, np.int32)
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
        """All ranks call this. It looks for new layers too, and has exchanges of its own."""
        self._find_tables()
        buffers = self.buffers()
        self._description = _describe(buffers)
        first, *others = map(dict, self._agreement.exchange(Phase.BUFFERS, self._description))
        self._common = [
            name
            for name, kind in first.items()
            if kind is not None and all(theirs.get(name) == kind for theirs in others)
        ]
        common = [buffers[name] for name in self._common]
        replication.broadcast(self._agreement, common, source, Phase.BUFFERS)
        self._lay_out(common)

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
    def incoming(self, source: int, any_changed: bool, parts: Parts) -> None:
        """All ranks call this with the record that `outgoing` went into."""
        buffers, self._in_hand = self._in_hand, []
        if any_changed:
            self.sync(source)
        elif self._field is None:
            replication.broadcast(self._agreement, buffers, source, Phase.BUFFERS)
        elif self._agreement.rank != source:
            self._words[:] = parts[self._field.name][0].value
            if all(map(is_dense, buffers)) and not any(map(torch.is_inference, buffers)):
                copy_all([buffer.data for buffer in buffers], self._views)
            else:
                for buffer, view in zip(buffers, self._views, strict=True):
                    replication.overwrite(buffer, view)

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
            self._field = Field("buffers", len(self._words))

    def _find_tables(self) -> None:
        """The tables are read anew after each batch, since modules add buffers and assign new tensors to them."""
        self._tables = [(f"{path}." if path else "", owner._buffers) for path, owner in self._module.named_modules()]


def _describe(buffers: dict[str, torch.Tensor]) -> list[Any]:
    return [
        (name, (buffer.shape, buffer.dtype) if buffer.layout is torch.strided and not buffer.is_meta else None)
        for name, buffer in buffers.items()
    ]
