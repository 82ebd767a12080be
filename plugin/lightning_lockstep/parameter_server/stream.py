"""A large tensor's bytes, from one process of the RPC group to another, over a connection of their own.

RPC allocates several buffers for each message, and glibc keeps dozens of megabytes of those. A stream needs one.
"""

import itertools
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from torch.distributed import rpc

from lightning_lockstep.job import listeners
from lightning_lockstep.parameter_server import mapped

_POLL_S = 0.05


class BrokenStream(RuntimeError):
    """The other process has gone, or has stopped sending."""


class Streams:
    """This process's tensors that wait to be read, and its reading of others'. It listens at `address` as it reads."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self._address, self._timeout_s = address, timeout_s
        self._held: dict[int, Tensor] = {}
        self._tickets = itertools.count()
        self._sending: set[socket.socket] = set()

    def hold(self, tensor: Tensor) -> int:
        """Returns the ticket by which one other process can read it, once."""
        ticket = next(self._tickets)
        self._held[ticket] = tensor
        return ticket

    def read(self, owner: str, ticket: int, size_bytes: int) -> Iterator[memoryview]:
        """Each piece is valid until the next is asked for."""
        buffer = memoryview(bytearray(mapped.PIECE_BYTES))
        try:
            with self._connection(owner, ticket) as connection, connection.makefile("rb") as incoming:
                for start in range(0, size_bytes, len(buffer)):
                    piece = buffer[: size_bytes - start]
                    if incoming.readinto(piece) < len(piece):
                        raise BrokenStream(f"'{owner}' hung up within a table of {size_bytes} bytes.")
                    yield piece
        except (ConnectionError, TimeoutError) as error:
            raise BrokenStream(f"'{owner}' stopped sending a table: {error}.") from None

    def send(self, ticket: int, address: str, port: int) -> None:
        tensor = self._held.pop(ticket).contiguous()
        on_cpu = tensor.device.type == "cpu"
        parts = [tensor] if on_cpu else tensor.view(-1).view(torch.uint8).split(mapped.LARGE_BYTES)
        with socket.create_connection((address, port), self._timeout_s) as connection:
            self._sending.add(connection)
            try:
                with suppress(ConnectionError):  # the reader has stopped, and knows why
                    for part in parts:
                        for piece in mapped.pieces(mapped.bytes_of(part.cpu())):
                            connection.sendall(piece)
            finally:
                self._sending.discard(connection)

    def close(self) -> None:
        """RPC's shutdown waits for its threads, so none may be left sending to a reader that hangs."""
        self._held.clear()
        for connection in list(self._sending):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _connection(self, owner: str, ticket: int) -> Iterator[socket.socket]:
        with listeners.open_port(self._address) as listener:
            # The request has no timeout, since a table may be huge. The sockets have one for each piece.
            request = rpc.rpc_async(owner, _send, (ticket, *listener.getsockname()[:2]), timeout=0)
            for _ in range(int(self._timeout_s / _POLL_S) + 1):
                if select.select([listener], [], [], _POLL_S)[0]:
                    break
                if request.done():
                    request.wait()
            else:
                raise TimeoutError(f"no call within {self._timeout_s:g} s")
            connection = listener.accept()[0]
        with connection:
            connection.settimeout(self._timeout_s)
            yield connection


_streams: Streams | None = None


def begin(address: str, timeout_s: float) -> None:
    global _streams
    _streams = Streams(address, timeout_s)


def current() -> Streams:
    assert _streams is not None
    return _streams


def end() -> None:
    if _streams is not None:
        _streams.close()


def _send(ticket: int, address: str, port: int) -> None:
    current().send(ticket, address, port)
