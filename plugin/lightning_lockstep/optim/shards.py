"""Which rank updates which part of the weights, and how the updated parts reach the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import LARGE_ELEMENTS, copy_all, share_of, span
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.segments import aligned, share_memory, tensor_at

# Runs start at multiples of this, so that each element goes through the same SIMD code as in the whole tensor.
_VECTOR_ELEMENTS = 64
# When owners are chosen, each run counts for this many elements more, which stands for the overhead of its calls.
_CALL_ELEMENTS = 1024


@dataclass(eq=False)
class Piece:
    """A run of one parameter's elements. Its owner's optimizer sees `weights` as a parameter in its own right."""

    parameter: int  # its index
    owner: int
    start: int
    stop: int
    weights: torch.Tensor
    state: dict[str, Any] = field(default_factory=dict)


def partition(counts: Sequence[int], size: int, split_all: bool) -> list[list[tuple[int, int, int]]]:
    """For each tensor, its (owner, start, stop) runs. Large ones are split evenly, and a small one has one owner."""
    # In a small model, a tensor already counts as large if it is over 1/24 of one rank's fair load.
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


class SharedWeights:
    """Gives each piece a slot in shared memory, which its owner writes. All ranks make one together."""

    def __init__(self, agreement: Agreement, pieces: Sequence[Piece]) -> None:
        self._slots: dict[Piece, torch.Tensor] = {}
        for dtype in dict.fromkeys(piece.weights.dtype for piece in pieces):
            table = _Table([piece for piece in pieces if piece.weights.dtype == dtype], agreement.size)
            memory = share_memory(agreement.exchange, agreement.rank, agreement.machine, table.count * dtype.itemsize)
            self._slots.update(table.slots(tensor_at(memory, 0, table.count, dtype)))

    def offer(self, pieces: Sequence[Piece]) -> None:
        """Call this with pieces that this rank has just updated, while they are in its cache."""
        copy_all([self._slots[piece] for piece in pieces], [piece.weights for piece in pieces])

    def deliver(self, pieces: Sequence[Piece]) -> None:
        """Copy in the pieces that others have updated. All ranks call this after an exchange that follows `offer`."""
        copy_all([piece.weights for piece in pieces], [self._slots[piece] for piece in pieces])


class GatheredWeights:
    """Brings the pieces to all ranks by all-gathers of about `cap_bytes` each, so the weights never exist twice."""

    def __init__(self, agreement: Agreement, pieces: Sequence[Piece], cap_bytes: int) -> None:
        self._agreement = agreement
        runs: list[list[Piece]] = []
        room_bytes = 0
        for _, group in groupby(pieces, lambda piece: piece.parameter):
            of_parameter = list(group)
            if room_bytes <= 0 or of_parameter[0].weights.dtype != runs[-1][0].weights.dtype:
                runs.append([])
                room_bytes = cap_bytes
            runs[-1] += of_parameter
            room_bytes -= sum(piece.weights.nbytes for piece in of_parameter)
        self._tables = [_Table(run, agreement.size) for run in runs]

    def offer(self, pieces: Sequence[Piece]) -> None:
        """There is nothing to do, since the pieces are read only in `deliver`."""

    def deliver(self, pieces: Sequence[Piece]) -> None:
        wanted = set(pieces)
        for table in self._tables:
            self._gather(table, wanted)

    def _gather(self, table: "_Table", wanted: set[Piece]) -> None:
        agreement = self._agreement
        flat = torch.empty(table.count, dtype=table.dtype, device=agreement.world.device)
        slots = table.slots(flat)
        mine = table.rows[agreement.rank]
        copy_all([slots[piece] for piece in mine], [piece.weights for piece in mine])
        with agreement.calling("weights", Phase.UPDATE) as group:
            as_bytes = flat.view(torch.uint8)
            group._allgather_base(as_bytes, as_bytes.chunk(agreement.size)[agreement.rank]).wait()
        theirs = [piece for piece in slots if piece in wanted]
        copy_all([piece.weights for piece in theirs], [slots[piece] for piece in theirs])


class _Table:
    """Pieces of one dtype in a flat buffer of `count` elements, with a row of equal width for each owner."""

    def __init__(self, pieces: Sequence[Piece], size: int) -> None:
        self.dtype = pieces[0].weights.dtype
        self.rows: list[list[Piece]] = [[] for _ in range(size)]
        for piece in pieces:
            self.rows[piece.owner].append(piece)
        self._counts = [[piece.stop - piece.start for piece in row] for row in self.rows]
        self.count = size * aligned(max(map(sum, self._counts)))

    def slots(self, flat: torch.Tensor) -> dict[Piece, torch.Tensor]:
        slots: dict[Piece, torch.Tensor] = {}
        for pieces, counts, row in zip(self.rows, self._counts, flat.chunk(len(self.rows)), strict=True):
            slots.update(zip(pieces, row[: sum(counts)].split(counts), strict=True))
        return slots
