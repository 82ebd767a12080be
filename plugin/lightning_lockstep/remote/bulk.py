"""Moving whole tables between processes, piece by piece, so that neither side needs room for a second copy.

A trainer does not even need room for one: it writes the pieces to a temporary file, and maps that.
"""

import copyreg
import ctypes
import io
import itertools
import math
import mmap
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from torch.distributed import rpc
from torch.nn.utils import parametrize

PIECE_BYTES = 4 << 20
_MADV_PAGEOUT = 21
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # or a private map larger than memory is refused
_RELEASE_EVERY_S = 0.002

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None

_offered: dict[int, Tensor] = {}
_tickets = itertools.count()
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class _Entry(NamedTuple):
    """`content` is the tensor itself, a ticket to read it by, or None for a tensor on the meta device."""

    content: Tensor | int | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool | None  # None unless it is a Parameter


class Offer(NamedTuple):
    owner: str
    skeleton: bytes
    entries: list[_Entry]


def offer(value: Any) -> Offer:
    """Describe `value` for one other process to `take`. Its tensors must not change until then."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    return Offer(rpc.get_worker_info().name, buffer.getvalue(), [_entry(tensor) for tensor in pickler.tensors])


def take(offered: Offer, *, in_files: bool) -> Any:
    """The value on offer. Tensors that were on the meta device arrive uninitialised."""
    tensors = []
    with torch.inference_mode(False):  # weights that come back from `test` must still be trainable
        for entry in offered.entries:
            if isinstance(entry.content, int):
                tensor = (_read_to_file if in_files else _read_to_memory)(offered.owner, entry)
            else:
                tensor = torch.empty(entry.shape, dtype=entry.dtype) if entry.content is None else entry.content
            tensors.append(tensor if entry.requires_grad is None else nn.Parameter(tensor, entry.requires_grad))
    unpickler = _Unpickler(io.BytesIO(offered.skeleton))
    unpickler.tensors = tensors
    return unpickler.load()


def filled(shape: tuple[int, ...], dtype: torch.dtype, value: float) -> Tensor:
    """As `torch.full`, but in a file if it is large."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes <= PIECE_BYTES:
        return torch.full(shape, value, dtype=dtype)
    piece = torch.full((PIECE_BYTES // dtype.itemsize,), value, dtype=dtype).view(torch.uint8)
    return _mapped((piece[: size_bytes - start] for start in range(0, size_bytes, PIECE_BYTES)), dtype).view(shape)


def withdraw_offers() -> None:
    _offered.clear()


@contextmanager
def not_resident() -> Iterator[None]:
    """Keep mapped tables from counting as this process's memory while something reads through them.

    The kernel would drop those pages when it ran short, but schedulers end a job by its resident size.
    """
    done = threading.Event()

    def keep_releasing() -> None:
        while not done.wait(_RELEASE_EVERY_S):
            _release_pages()
        _release_pages()

    thread = threading.Thread(target=keep_releasing, name="lockstep-pages", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _release_pages() -> None:
    for mapped in list(_maps) if sys.platform == "linux" else ():
        with suppress(OSError):  # before Linux 5.4
            mapped.madvise(_MADV_PAGEOUT)


def _entry(tensor: Tensor) -> _Entry:
    content: Tensor | int | None = None
    if not tensor.is_meta:
        content = tensor.detach()
        if tensor.layout == torch.strided and tensor.nbytes > PIECE_BYTES:
            ticket = next(_tickets)
            _offered[ticket], content = content.contiguous().view(-1).view(torch.uint8), ticket
        else:
            content = content.cpu()
    is_parameter = isinstance(tensor, nn.Parameter)
    return _Entry(content, tuple(tensor.shape), tensor.dtype, tensor.requires_grad if is_parameter else None)


def _piece(ticket: int, start: int) -> Tensor:
    whole = _offered[ticket]
    if start + PIECE_BYTES >= len(whole):
        del _offered[ticket]
    return whole[start : start + PIECE_BYTES].to("cpu", copy=True)  # RPC would send a view's whole storage


def _pieces(owner: str, entry: _Entry) -> Iterator[Tensor]:
    for start in range(0, math.prod(entry.shape) * entry.dtype.itemsize, PIECE_BYTES):
        yield rpc.rpc_sync(owner, _piece, (entry.content, start))
        if _malloc_trim is not None:  # glibc does not reuse freed aligned blocks well, and would keep dozens of pieces
            _malloc_trim(0)


def _read_to_memory(owner: str, entry: _Entry) -> Tensor:
    tensor = torch.empty(entry.shape, dtype=entry.dtype)
    places = tensor.view(-1).view(torch.uint8).split(PIECE_BYTES)
    for place, piece in zip(places, _pieces(owner, entry), strict=True):
        place.copy_(piece)
    return tensor


def _read_to_file(owner: str, entry: _Entry) -> Tensor:
    return _mapped(_pieces(owner, entry), entry.dtype).view(entry.shape)


def _mapped(pieces: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    with tempfile.TemporaryFile(prefix="lockstep-") as file:
        for piece in pieces:
            file.write(piece.numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    _maps.add(mapped)
    return torch.frombuffer(mapped, dtype=dtype)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._index_of: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._index_of:
            self._index_of[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._index_of[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # torch refuses to pickle these
            return copyreg.__newobj__, (type(value),), super(type(value), value).__getstate__()  # type: ignore[attr-defined]
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]
