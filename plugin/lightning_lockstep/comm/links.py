"""The two ways in which every rank's bytes reach every other rank."""

import hashlib
import struct
from typing import Protocol

import torch
import torch.distributed as dist

from lightning_lockstep.comm.segments import Exchange
from lightning_lockstep.comm.semaphores import SharedBarrier
from lightning_lockstep.job import signatures
from lightning_lockstep.job.world import World

CHANNEL = "agreement"
_LENGTH = struct.Struct("<q")


class Link(Protocol):
    def all_gather(self, name: str, message: bytes) -> list[bytes]:
        """All ranks call this, with messages of any lengths, and get all the messages in rank order."""


class GlooLink:
    """Each rank sends one frame of fixed size. A second collective follows if any message is too long for its frame.

    The frame of a long message holds its hash. Ranks often compare long descriptions of their models, and if all the
    hashes are equal those need not travel. Messages are signed, because their receivers unpickle them.
    """

    _FRAME_BYTES = 512
    _MOST_DIGESTED_BYTES = 1 << 20  # A longer message is most likely data, which differs by rank.

    def __init__(self, world: World, group: dist.ProcessGroup) -> None:
        self._world = world
        self._group = group
        self._sent = bytearray(self._FRAME_BYTES)
        self._received = bytearray(self._FRAME_BYTES * world.size)
        self._frame = _as_tensor(self._sent)
        self._frames = list(_as_tensor(self._received).chunk(world.size))

    def all_gather(self, name: str, message: bytes) -> list[bytes]:
        key = self._world.signing_key
        mine = signatures.sign(key, message)
        everyone = self._gather_frames(name, mine)
        return [message if theirs == mine else signatures.verified(key, theirs) for theirs in everyone]

    def _gather_frames(self, name: str, message: bytes) -> list[bytes]:
        room = self._FRAME_BYTES - _LENGTH.size
        is_digested = room < len(message) <= self._MOST_DIGESTED_BYTES
        content = hashlib.blake2b(message).digest() if is_digested else message[:room]
        self._sent[:] = _LENGTH.pack(len(message)) + content.ljust(room)
        with self._world.waiting(CHANNEL, name):
            dist.all_gather(self._frames, self._frame, group=self._group)
            if is_digested and self._received == self._sent * self._world.size:
                return [message] * self._world.size
            starts = range(_LENGTH.size, len(self._received), self._FRAME_BYTES)
            lengths = [_LENGTH.unpack_from(self._received, start - _LENGTH.size)[0] for start in starts]
            long = self._gather_long(message, {rank: length for rank, length in enumerate(lengths) if length > room})
        return [
            long.get(rank) or bytes(self._received[start : start + length])
            for rank, (start, length) in enumerate(zip(starts, lengths, strict=True))
        ]

    def _gather_long(self, message: bytes, lengths: dict[int, int]) -> dict[int, bytes]:
        if not lengths:
            return {}
        width = max(lengths.values())
        rank = self._world.rank
        mine = bytearray((message if rank in lengths else b"").ljust(width))
        if len(lengths) == 1:
            (source,) = lengths
            dist.broadcast(_as_tensor(mine), source, group=self._group)
            return {source: bytes(mine)}
        rows = [bytearray(width) for _ in range(self._world.size)]
        dist.all_gather([_as_tensor(row) for row in rows], _as_tensor(mine), group=self._group)
        return {source: bytes(memoryview(rows[source])[:length]) for source, length in lengths.items()}


class SharedLink:
    """For a world on one machine. Each rank writes to a slot in shared memory, and reads all slots after a barrier.

    Each rank has two slots, used in turn, so that it never overwrites one that a slower rank is still reading. A long
    message takes several rounds.
    """

    _SLOT_BYTES = 1 << 17

    def __init__(self, world: World, exchange: Exchange) -> None:
        self._rank = world.rank
        self._barrier = SharedBarrier(world, exchange, range(world.size), CHANNEL, 2 * world.size * self._SLOT_BYTES)
        self._slots = [
            [self._barrier.offset + (2 * rank + turn) * self._SLOT_BYTES for rank in range(world.size)]
            for turn in (0, 1)
        ]

    def all_gather(self, name: str, message: bytes) -> list[bytes]:
        parts, more = self._round(name, message, 0)
        if not more:
            return parts
        rounds = [parts]
        while more:
            parts, more = self._round(name, message, len(rounds) * (self._SLOT_BYTES - _LENGTH.size))
            rounds.append(parts)
        return [b"".join(pieces) for pieces in zip(*rounds, strict=True)]

    def _round(self, name: str, message: bytes, sent_bytes: int) -> tuple[list[bytes], bool]:
        """Returns the next part of each rank's message, and whether any rank has more to send."""
        room = self._SLOT_BYTES - _LENGTH.size
        memory = self._barrier.memory
        slots = self._slots[self._barrier.turn]
        frame = _LENGTH.pack(max(0, len(message) - sent_bytes)) + message[sent_bytes : sent_bytes + room]
        memory[slots[self._rank] : slots[self._rank] + len(frame)] = frame
        self._barrier.wait(name)
        parts = []
        more = False
        for slot in slots:
            (left,) = _LENGTH.unpack_from(memory, slot)
            if left > room:
                left = room
                more = True
            parts.append(memory[slot + _LENGTH.size : slot + _LENGTH.size + left])
        return parts, more


class LoneLink:
    """For a world of one rank."""

    def all_gather(self, name: str, message: bytes) -> list[bytes]:
        return [message]


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
