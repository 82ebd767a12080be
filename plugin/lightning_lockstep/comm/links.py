"""The two ways in which every rank's bytes reach every other rank."""

import struct
from typing import Protocol

import torch
import torch.distributed as dist

from lightning_lockstep.comm.segments import Exchange
from lightning_lockstep.comm.semaphores import SharedBarrier
from lightning_lockstep.comm.world import World

CHANNEL = "agreement"
_LENGTH = struct.Struct("<q")


class Link(Protocol):
    def all_gather(self, name: str, message: bytes) -> list[bytes]:
        """All ranks call this, with messages of any lengths, and get all the messages in rank order."""


class GlooLink:
    """One fixed-size frame a rank, and a broadcast more for each message that outgrows its frame."""

    _FRAME_BYTES = 512

    def __init__(self, world: World, group: dist.ProcessGroup) -> None:
        self._world, self._group = world, group
        self._sent = bytearray(self._FRAME_BYTES)
        self._received = bytearray(self._FRAME_BYTES * world.size)
        self._frame = _as_tensor(self._sent)
        self._frames = list(_as_tensor(self._received).chunk(world.size))

    def all_gather(self, name: str, message: bytes) -> list[bytes]:
        room = self._FRAME_BYTES - _LENGTH.size
        _LENGTH.pack_into(self._sent, 0, len(message))
        if len(message) <= room:
            self._sent[_LENGTH.size : _LENGTH.size + len(message)] = message
        messages = []
        with self._world.waiting(CHANNEL, name):
            dist.all_gather(self._frames, self._frame, group=self._group)
            for rank in range(self._world.size):
                start = rank * self._FRAME_BYTES
                (length,) = _LENGTH.unpack_from(self._received, start)
                if length <= room:
                    whole = self._received[start + _LENGTH.size : start + _LENGTH.size + length]
                else:
                    whole = bytearray(message if rank == self._world.rank else length)
                    dist.broadcast(_as_tensor(whole), rank, group=self._group)
                messages.append(bytes(whole))
        return messages


class SharedLink:
    """A slot a rank in shared memory, for a world on one machine. Long messages take several rounds."""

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
        room = self._SLOT_BYTES - _LENGTH.size
        memory, slots = self._barrier.memory, self._slots[self._barrier.turn]
        frame = _LENGTH.pack(max(0, len(message) - sent_bytes)) + message[sent_bytes : sent_bytes + room]
        memory[slots[self._rank] : slots[self._rank] + len(frame)] = frame
        self._barrier.wait(name)
        parts, more = [], False
        for slot in slots:
            (left,) = _LENGTH.unpack_from(memory, slot)
            if left > room:
                left, more = room, True
            parts.append(memory[slot + _LENGTH.size : slot + _LENGTH.size + left])
        return parts, more


class LoneLink:
    """For a world of one rank."""

    def all_gather(self, name: str, message: bytes) -> list[bytes]:
        return [message]


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
