"""Gathering lists that are too large to hold twice, such as predictions."""

import io
from collections import deque
from collections.abc import Sequence
from functools import partial
from pickle import PickleBuffer, Unpickler
from typing import Any, TypeVar

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.objects import SharingPickler

T = TypeVar("T")

# Below 128 KiB a piece stays in cache and malloc reuses its memory. On a network each piece costs round trips.
_LOCAL_PIECE_BYTES = 120 << 10
_NETWORK_PIECE_BYTES = 1 << 20


def gather_lists(agreement: Agreement, name: str, items: Sequence[T]) -> list[list[T]]:
    """All ranks call this, and all get every rank's items: their own as they are, and the others' on the CPU.

    The ranks take turns to pickle their items into a stream, which the others unpickle as it arrives. So a rank holds
    only a few pieces of the stream beside the result.
    """
    everyone = []
    for source in range(agreement.size):
        if source == agreement.rank:
            _send(items, _Writer(agreement, name))
            everyone.append(list(items))
        else:
            everyone.append(_receive(io.BufferedReader(_Reader(agreement, name, source))))
    return everyone


def _send(items: Sequence[Any], writer: "_Writer") -> None:
    """Pickle each item as a list of one.

    A pickler keeps alive all that it has seen, so a new one takes over after about each piece. An empty list tells the
    receiver to take a new unpickler too.
    """
    left = deque(items)
    while left:
        pickler = SharingPickler(writer)
        pieces_before = writer.pieces
        while left and writer.pieces == pieces_before:
            pickler.dump([left.popleft()])
        pickler.dump([])
    writer.close()


def _receive(stream: io.BufferedReader) -> list[Any]:
    items = []
    while stream.peek(1):
        unpickler = Unpickler(stream)
        while item := unpickler.load():
            items += item
    return items


class _Writer:
    """Sends what is written in pieces, and an empty piece at the end.

    It is not an `io` class, since that would call `close`, and so communicate, when it is garbage-collected.
    """

    def __init__(self, agreement: Agreement, name: str) -> None:
        self._send = partial(agreement.exchange, name)
        self._piece = bytearray()
        self._piece_bytes = _LOCAL_PIECE_BYTES if agreement.in_shared_memory else _NETWORK_PIECE_BYTES
        self.pieces = 0

    def write(self, data: Any) -> None:
        rest = PickleBuffer(data).raw()
        while len(rest) >= (room := self._piece_bytes - len(self._piece)):
            self._send(b"".join([self._piece, rest[:room]]))
            self._piece = bytearray()
            self.pieces += 1
            rest = rest[room:]
        self._piece += rest

    def close(self) -> None:
        if self._piece:
            self._send(bytes(self._piece))
        self._send(b"")


class _Reader(io.RawIOBase):
    """Reads the pieces that the `_Writer` of rank `source` sends, up to the empty one."""

    def __init__(self, agreement: Agreement, name: str, source: int) -> None:
        self._pieces = iter(lambda: agreement.exchange(name, b"")[source], b"")
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(rest))
        buffer[:count] = rest[:count]
        self._rest = rest[count:]
        return count
