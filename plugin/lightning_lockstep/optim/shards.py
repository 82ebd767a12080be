"""Which rank updates which part of the weights, and how the updated parts reach the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import LARGE_ELEMENTS, copy_all, share_of, span
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.segments import aligned, share_memory, tensor_at

# Runs start at multiples of this, so that each element meets the same vectorised code as in the whole tensor.
_VECTOR_ELEMENTS = 64
# What an update costs a tensor regardless of its size, in elements.
_CALL_ELEMENTS = 64


@dataclass(eq=False)
class Piece:
    """A run of one parameter's elements. Its owner's optimizer sees `weights` as a parameter in its own right."""

    parameter: int
    owner: int
    start: int
    stop: int
    weights: torch.Tensor
    slot: torch.Tensor = field(init=False)
    state: dict[str, Any] = field(default_factory=dict)


def partition(counts: Sequence[int], size: int, split_all: bool) -> list[list[tuple[int, int, int]]]:
    """For each tensor, its (owner, start, stop) runs. Large ones are split evenly, and small ones dealt out whole."""
    threshold = 0 if split_all else min(LARGE_ELEMENTS, max(sum(counts) // (24 * size), size * _VECTOR_ELEMENTS))
    multiple = 1 if split_all else _VECTOR_ELEMENTS
    runs: list[list[tuple[int, int, int]]] = [[] for _ in counts]
    loads = [0] * size
    for index in sorted(range(len(counts)), key=lambda index: -counts[index]):
        if counts[index] > threshold:
            shares = [(owner, *share_of(counts[index], size, owner, multiple)) for owner in range(size)]
        else:
            shares = [(loads.index(min(loads)), 0, counts[index])]
        runs[index] = [(owner, start, stop) for owner, start, stop in shares if start < stop]
        for owner, start, stop in runs[index]:
            loads[owner] += stop - start + _CALL_ELEMENTS
    return runs


def cut(parameters: Sequence[torch.Tensor], agreement: Agreement, split_all: bool, most: Sequence[int]) -> list[Piece]:
    """Everyone's pieces. This rank's own have at most `most[i]` elements for parameter i."""
    pieces = []
    for index, runs in enumerate(partition([p.numel() for p in parameters], agreement.size, split_all)):
        weights = parameters[index].detach()
        for owner, start, stop in runs:
            step = most[index] if owner == agreement.rank else stop - start
            for first in range(start, stop, step):
                last = min(first + step, stop)
                pieces.append(Piece(index, owner, first, last, span(weights, first, last)))
    return pieces


class WeightExchange:
    """Gives each piece a `slot`. Its owner writes the new weights there, and the others read them after `deliver`.

    The slots lie in shared memory, or else in buffers that are all-gathered. All ranks make one together.
    """

    def __init__(self, agreement: Agreement, pieces: Sequence[Piece], shared: bool) -> None:
        self._agreement = agreement
        self._gathers: list[tuple[list[torch.Tensor], torch.Tensor]] = []
        for dtype in dict.fromkeys(piece.weights.dtype for piece in pieces):
            owned = [[p for p in pieces if p.weights.dtype == dtype and p.owner == r] for r in range(agreement.size)]
            width = aligned(max(sum(piece.stop - piece.start for piece in row) for row in owned))
            if shared:
                size_bytes = agreement.size * width * dtype.itemsize
                memory = share_memory(agreement.exchange, agreement.rank, agreement.machine, size_bytes)
                rows = list(tensor_at(memory, 0, agreement.size * width, dtype).split(width))
            else:
                rows = [torch.zeros(width, dtype=dtype, device=agreement.world.device) for _ in owned]
                self._gathers.append((rows, rows[agreement.rank]))
            for row, its_pieces in zip(rows, owned, strict=True):
                counts = [piece.stop - piece.start for piece in its_pieces]
                for piece, slot in zip(its_pieces, row[: sum(counts)].split(counts), strict=True):
                    piece.slot = slot

    def deliver(self, pieces: Sequence[Piece]) -> None:
        """All ranks call this with the pieces that others updated. In shared memory they must meet first."""
        for rows, mine in self._gathers:
            group = self._agreement.group("weights")
            with self._agreement.world.waiting("weights", Phase.UPDATE):
                dist.all_gather(rows, mine, group=group)
        copy_all([piece.weights for piece in pieces], [piece.slot for piece in pieces])
