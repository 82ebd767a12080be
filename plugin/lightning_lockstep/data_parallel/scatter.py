"""Cutting a call's arguments into one chunk for each device."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from lightning_lockstep.data.structures import (
    Path,
    counting_versions,
    dotted,
    hides_tensors,
    is_cache,
    move,
    parts,
    rebuild,
    sequence_like,
    tensors_in,
)
from lightning_lockstep.data_parallel.batch_dims import BatchDims
from lightning_lockstep.errors import ConfigurationError

Array = torch.Tensor | np.ndarray


class CannotSplit(Exception):
    """This call has to run whole. The message says why."""


class Cut(NamedTuple):
    """A tensor among a call's arguments, and each replica's copy of its part."""

    tensor: torch.Tensor
    dim: int
    pieces: list[torch.Tensor]


class _Evidence(IntEnum):
    """Where a size that could be the batch size was found. The best evidence comes first."""

    NAMED_TENSOR = 0  # The user has named it in `batch_dim`.
    TENSOR = 1
    SAMPLE_LIST = 2  # This is the length of a list whose items cannot each be a batch.
    TENSOR_IN_LIST = 3
    UNCERTAIN_LIST = 4


def chunk_sizes(samples: int, devices: int) -> list[int]:
    """The chunks' sizes, which are as equal as they can be, with the larger first.

    A device stays idle instead of getting a single sample. BatchNorm refuses one, and `squeeze()` drops its dimension.
    """
    count = max(1, min(samples // 2, devices))
    return [samples // count + (index < samples % count) for index in range(count)]


def count_samples(arguments: dict[str, Any], dims: BatchDims, expected: int | None = None) -> int:
    """The batch size of a call: `expected` if an argument has it, or else that of the first batched argument."""
    if isinstance(dims.module, torch.nn.EmbeddingBag) and arguments.get("offsets") is not None:
        raise CannotSplit("its offsets point into the whole batch's input")
    found = [entry for name, value in arguments.items() for entry in _sizes(value, (name,), dims)]
    if dims.sequence_dim is not None:
        sequence = next(iter(arguments.values()), None)
        if isinstance(sequence, torch.Tensor) and sequence.dim() < 3:
            raise CannotSplit(f"its input has shape {tuple(sequence.shape)}, which is one sequence and not a batch")
        expected = None
    if not found:
        raise CannotSplit("no argument has a batch dimension")
    if any(size == expected for _, size in found):
        return expected or 0
    best = min(evidence for evidence, _ in found)
    sizes = [size for evidence, size in found if evidence == best]
    return next((size for size in sizes if size != 1), 1)  # a size of 1 beside larger ones is there to broadcast


def _sizes(
    value: Any, path: Path, dims: BatchDims, evidence: _Evidence = _Evidence.TENSOR
) -> Iterator[tuple[_Evidence, int]]:
    """Yield each size in `value` that could be the batch size. `evidence` is what a tensor at this place counts as."""
    if dims.is_unbatched(path):
        return
    if isinstance(value, PackedSequence) or is_cache(value):
        raise CannotSplit(f"'{dotted(path)}' is a {type(value).__name__}, which cannot be cut by sample")
    if isinstance(value, Array):
        if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
            raise CannotSplit(f"'{dotted(path)}' is a sparse or nested tensor, which cannot be cut by sample")
        if (dim := dims.dim(path, value.ndim)) is not None:
            yield (_Evidence.NAMED_TENSOR if dims.is_named(path) else evidence), value.shape[dim]
    elif (items := parts(value)) is not None:
        if could_be_samples(value):
            leading = {tensor.shape[:1] for tensor in tensors_in(value)}
            is_certain = len(leading) != 1 or leading == {()} or path in dims.sample_lists
            yield (_Evidence.SAMPLE_LIST if is_certain else _Evidence.UNCERTAIN_LIST), len(value)
            evidence = _Evidence.TENSOR_IN_LIST
        for key, item in items.items():
            yield from _sizes(item, (*path, str(key)), dims, evidence)
    elif hides_tensors(value):
        raise CannotSplit(
            f"'{dotted(path)}' is a {type(value).__name__}, whose tensors are out of reach. Make it a dataclass or "
            f"a dict, or pass it whole with unbatched=['{path[-1]}']"
        )


def could_be_samples(value: Any) -> bool:
    """Whether this is a sequence of items so alike that each may be one sample."""
    if not isinstance(value, list | tuple) or not value or hasattr(value, "_fields"):
        return False
    if isinstance(value, tuple) and isinstance(value[0], int | float):  # a shape or a range
        return False
    kinds = {(item.dtype, item.ndim) if isinstance(item, Array) else type(item) for item in value if item is not None}
    return len(kinds) <= 1 or not any(True for _ in tensors_in(value))


def holds_batches(value: Sequence, samples: int, path: Path, dims: BatchDims) -> bool:
    """Whether each item is a batch of its own, as in a list of inputs or of the layers' hidden states."""
    for item in value:
        first = next(tensors_in(item), None)
        dim = None if first is None else dims.dim(path, first.dim())
        if first is None or dim is None or first.shape[dim] != samples:
            return False
    return True


class Scatter:
    """One call's arguments, cut up. `chunks[i]` goes to `devices[i]`, and `descriptions` says what was cut where.

    `cuts` has the tensors that were cut, and `whole` has the first replica's copies of those that were not.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        dims: BatchDims,
        sizes: Sequence[int],
        root: torch.device,
        devices: Sequence[torch.device],
    ) -> None:
        self._dims = dims
        self._sizes = sizes
        self._root = root
        self._devices = devices
        self._samples = sum(sizes)
        self._pieces_by_tensor: dict[tuple[int, int], list] = {}
        self.descriptions: list[str] = []
        self.cuts: list[Cut] = []
        self.whole: list[torch.Tensor] = []
        columns = {name: self._split(value, (name,)) for name, value in arguments.items()}
        if not self.descriptions:
            # Every argument was taken for one without samples, so what earlier calls showed no longer holds.
            dims.fixed_shapes.clear()
            self.whole.clear()
            columns = {name: self._split(value, (name,)) for name, value in arguments.items()}
        self.chunks = [{name: column[i] for name, column in columns.items()} for i in range(len(sizes))]

    def _split(self, value: Any, path: Path) -> list:
        """What each replica gets of `value`."""
        if self._dims.is_unbatched(path):
            return self._copy(value)
        if isinstance(value, Array):
            return self._split_array(value, path)
        items = parts(value)
        if not items:
            return [value] * len(self._sizes)
        if self._is_sample_list(value, path):
            self.descriptions.append(f"'{dotted(path)}' by item")
            return self._cut_list(value)
        columns = {key: self._split(item, (*path, str(key))) for key, item in items.items()}
        if all(piece is items[key] for key, column in columns.items() for piece in column):
            return [value] * len(self._sizes)
        return [rebuild(value, {key: column[i] for key, column in columns.items()}) for i in range(len(self._sizes))]

    def _is_sample_list(self, value: Any, path: Path) -> bool:
        if not could_be_samples(value) or self._is_fixed(path, (len(value),), len(value)):
            return False
        if path not in self._dims.sample_lists and holds_batches(value, self._samples, path, self._dims):
            return False
        if self._samples > 1:
            self._dims.sample_lists.add(path)
        return True

    def _is_fixed(self, path: Path, shape: tuple[int, ...], size: int) -> bool:
        """Whether a value lacks the batch size, or had this same shape in a call with another batch size."""
        if size != self._samples:
            self._dims.fixed_shapes[path] = shape
        return self._dims.fixed_shapes.get(path) == shape

    def _split_array(self, value: Array, path: Path) -> list:
        dims = self._dims
        shape = tuple(value.shape)
        dim = dims.dim(path, value.ndim)
        if dim is None:
            return self._copy(value)
        if not dims.is_certain(path):
            if self._is_fixed(path, shape, shape[dim]):
                return self._copy(value)
        elif shape[dim] == 1 and self._samples > 1:
            return self._copy(value)
        elif shape[dim] % self._samples:
            raise ConfigurationError(
                f"The argument '{dotted(path)}' of '{dims.name}' has shape {shape}, whose dimension {dim} does not "
                f"hold the call's {self._samples} samples. Correct batch_dim, or name the argument in unbatched."
            )
        self.descriptions.append(f"'{dotted(path)}' {shape} along dimension {dim}")
        if (
            id(value),
            dim,
        ) not in self._pieces_by_tensor:  # attention takes a faster path when query, key and value are one
            self._pieces_by_tensor[id(value), dim] = self._cut(value, dim, shape[dim] // self._samples)
        return self._pieces_by_tensor[id(value), dim]

    def _cut_list(self, value: Any) -> list:
        pieces = [sequence_like(value, list(value[start:end])) for start, end in self._bounds()]
        return [move(piece, self._root, device) for piece, device in zip(pieces, self._devices, strict=True)]

    def _cut(self, value: Array, dim: int, rows_per_sample: int) -> list:
        if isinstance(value, np.ndarray):
            return np.split(value, [end * rows_per_sample for _, end in self._bounds()][:-1], dim)
        views = value.split([size * rows_per_sample for size in self._sizes], dim)
        # Views share a version counter, so one replica's in-place operation would spoil the others' graphs.
        with counting_versions():
            pieces = [
                view.to(device if value.device == self._root else value.device, copy=True)
                for view, device in zip(views, self._devices, strict=True)
            ]
        self.cuts.append(Cut(value, dim, pieces))
        return pieces

    def _copy(self, value: Any) -> list:
        copies = [move(value, self._root, device) for device in self._devices]
        self.whole.extend(tensors_in(copies[0]))
        return copies

    def _bounds(self) -> Iterator[tuple[int, int]]:
        return pairwise(accumulate(self._sizes, initial=0))
