"""Joining the replicas' outputs into what one device would have returned."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from lightning_lockstep.data.structures import (
    Path,
    dotted,
    hides_tensors,
    move,
    parts,
    rebuild,
    sequence_like,
    tensors_in,
)
from lightning_lockstep.data_parallel.batch_dims import BatchDims
from lightning_lockstep.data_parallel.scatter import could_be_samples, holds_batches
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job.notices import Notices


class CannotJoin(ConfigurationError):
    """The replicas' values at `path` do not make one value."""

    path: Path
    reason: str


class Gather:
    """Joins one value from each replica on the root device.

    `shared` holds the ids of the first replica's tensors that every replica has alike: weights and whole arguments.
    """

    def __init__(
        self,
        dims: BatchDims,
        sizes: Sequence[int],
        root: torch.device,
        devices: Sequence[torch.device],
        notices: Notices,
        shared: Collection[int] = (),
    ) -> None:
        self._dims = dims
        self._sizes = list(sizes)
        self._root = root
        self._devices = devices
        self._notices = notices
        self._shared = shared
        self._uneven = len(set(sizes)) > 1

    def __call__(self, values: Sequence[Any], path: Path = ("output",)) -> Any:
        first = values[0]
        if len(values) == 1 or id(first) in self._shared or self._dims.is_unbatched(path):
            return self._first(values)
        if any(type(value) is not type(first) for value in values) and not _all_numbers(values):
            raise self._refuse(path, f"its types differ: {[type(value).__name__ for value in values]}")
        if isinstance(first, PackedSequence):
            raise self._refuse(path, "it is a PackedSequence, which has no batch dimension")
        if isinstance(first, torch.Tensor):
            return self._tensors(values, path)
        if isinstance(first, np.ndarray) and first.ndim:
            dim = self._find_dim([value.shape for value in values], path)
            return self._constant(values, path) if dim is None else np.concatenate(values, dim)
        if isinstance(first, torch.Size) and [list(value[:1]) for value in values] == [[n] for n in self._sizes]:
            return torch.Size([sum(self._sizes), *first[1:]])
        if type(first) is int:
            return self._integers(values, path)
        if parts(first) is None:
            return self._constant(values, path)
        if self._are_sample_lists(values, path):
            moved = [move(value, device, self._root) for value, device in zip(values, self._devices, strict=True)]
            return sequence_like(first, [item for value in moved for item in value])
        items = [parts(value) or {} for value in values]
        if any(item.keys() != items[0].keys() for item in items):
            raise self._refuse(path, f"its keys differ: {[list(item) for item in items]}")
        return rebuild(first, {key: self([item[key] for item in items], (*path, str(key))) for key in items[0]})

    def _are_sample_lists(self, values: Sequence[Any], path: Path) -> bool:
        if not all(could_be_samples(value) or (isinstance(value, list) and not value) for value in values):
            return False
        dims = self._dims
        lengths = [len(value) for value in values]
        if len(set(lengths)) > 1:
            dims.sample_lists.add(path)
            return True
        if lengths != self._sizes:
            dims.fixed_shapes[path] = (lengths[0],)
        if dims.fixed_shapes.get(path) == (lengths[0],):
            return False
        if path in dims.sample_lists:
            return True
        if isinstance(values[0], tuple) and next(tensors_in(values[0]), None) is not None:
            return False  # several results
        return not all(holds_batches(value, lengths[0], path, dims) for value in values)

    def _tensors(self, values: Sequence[torch.Tensor], path: Path) -> torch.Tensor:
        if len({value.dim() for value in values}) > 1:
            raise self._refuse(path, f"its shapes are {[tuple(value.shape) for value in values]}")
        first = values[0]
        shapes = [tuple(value.shape) for value in values]
        if first.dim() == 0:
            return self._scalars(values, path)
        dim = self._find_dim(shapes, path)
        if dim is None:
            dim = self._dims.dim(path, first.dim()) or 0
            if self._is_common(values, dim, path):
                return self._first(values)
            if first.numel() == 1:
                return self._scalars(values, path)
            if self._uneven or first.shape[dim] % self._sizes[0]:
                self._notices.once(
                    ("joined", self._dims.name, path),
                    f"'{dotted(path)}' of '{self._dims.name}' has shape {shapes[0]} for chunks of {self._sizes} "
                    f"samples, and was joined along dimension {dim}. That is right for selected rows, and wrong for a "
                    "statistic over the batch, which belongs in the step.",
                )
        target = self._root if first.device == self._devices[0] else first.device
        if all(value.device == target for value in values):
            return torch.cat(list(values), dim)
        return _Concatenate.apply(target, dim, *values)

    def _find_dim(self, shapes: list[tuple[int, ...]], path: Path) -> int | None:
        """The dimension to join along, or None if no dimension follows the chunks' sizes."""
        dims = self._dims
        ndim = len(shapes[0])
        usual = dims.dim(path, ndim) or 0
        varying = [dim for dim in range(ndim) if len({shape[dim] for shape in shapes}) > 1]
        matching = [dim for dim in range(ndim) if [shape[dim] for shape in shapes] == self._sizes]
        # Chunks of different sizes settle the question, and the answer is kept for calls whose chunks are all equal.
        if len(varying) > 1 or (varying and varying[0] not in matching and usual in matching):
            raise self._refuse(path, f"its shapes are {shapes}, which differ in more than the batch dimension")
        if varying:
            dims.output_dims[path] = varying[0]
        elif self._uneven and not dims.is_named(path):
            dims.output_dims.setdefault(path, None)
        if not varying and dims.is_certain(path):
            return usual
        if path in dims.output_dims and (dims.output_dims[path] or 0) < ndim:
            return dims.output_dims[path]
        if usual in matching:
            return usual
        # Rows that are a multiple of the chunk's size are flattened samples, whatever else happens to match.
        return matching[0] if len(matching) == 1 and shapes[0][usual] % self._sizes[0] else None

    def _is_common(self, values: Sequence[torch.Tensor], dim: int, path: Path) -> bool:
        """Whether every replica computed the same tensor, such as a table of positions."""
        first = values[0].detach()
        if not all(torch.equal(first, value.detach().to(first.device)) for value in values[1:]):
            return False
        if self._uneven or first.shape[dim] % self._sizes[0] or self._dims.output_dims.get(path, dim) is None:
            return True
        # If all its rows are alike too, they may be flattened samples after a layer that starts at zero.
        return first.numel() > 0 and not torch.equal(first, first.narrow(dim, 0, 1).expand_as(first))

    def _scalars(self, values: Sequence[Any], path: Path) -> Any:
        what = (
            f"returned a scalar as '{dotted(path)}'" if path[0] == "output" else "gave a scalar to a metric or to log"
        )
        self._notices.once(
            "scalar",
            f"Each replica of '{self._dims.name}' {what}. Such scalars become their mean, weighted by chunk size: "
            "right for a mean over samples, but not for one over tokens once their number varies. Return a value a "
            "sample and reduce it in the step to get exactly what one device would.",
        )
        moved = [move(value, device, self._root) for value, device in zip(values, self._devices, strict=True)]
        exact = isinstance(moved[0], torch.Tensor) and not (moved[0].is_floating_point() or moved[0].is_complex())
        if exact and all(value == moved[0] for value in moved):
            return moved[0]
        return sum(value * (size / sum(self._sizes)) for value, size in zip(moved, self._sizes, strict=True))

    def _integers(self, values: Sequence[Any], path: Path) -> Any:
        """If each replica returns its chunk's size, as from `len(x)`, give the batch's size.

        With equal chunks that looks like a constant, so it is decided by what an earlier call with unequal ones showed.
        """
        follows = self._dims.counts_samples
        if list(values) != self._sizes:
            follows[path] = False
        elif self._uneven:
            follows[path] = True
        return sum(values) if follows.get(path) else self._constant(values, path)

    def _constant(self, values: Sequence[Any], path: Path) -> Any:
        """Join values that have no batch dimension. They must be equal, or else be numbers, which are averaged."""
        first = values[0]
        if all(value is first for value in values):
            return first
        if isinstance(first, torch.device) and first == self._devices[0]:
            return self._root
        if hides_tensors(first):
            raise self._refuse(path, f"it is a {type(first).__name__}, and not a tensor, dict, tuple or dataclass")
        if all(np.all(value == first) for value in values):
            return first
        if _all_numbers(values):
            return self._scalars(values, path)
        raise self._refuse(path, f"its values differ: {list(values)!r:.200}")

    def _first(self, values: Sequence[Any]) -> Any:
        return move(values[0], self._devices[0], self._root)

    def _refuse(self, path: Path, reason: str) -> CannotJoin:
        error = CannotJoin(
            f"Cannot join '{dotted(path)}' from the replicas of '{self._dims.name}': {reason}. Return tensors with "
            f"a row a sample, keep the first replica's with unbatched=['{dotted(path)}'], or choose other modules "
            "with parallelize=[...]."
        )
        error.path = path
        error.reason = reason
        return error


def _all_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float | np.number) and not isinstance(value, bool) for value in values)


class _Concatenate(torch.autograd.Function):
    """`torch.cat` across devices. Moving the pieces first would hold the outputs twice on the fullest device."""

    @staticmethod
    def forward(ctx: Any, target: torch.device, dim: int, *pieces: torch.Tensor) -> torch.Tensor:
        ctx.dim = dim
        ctx.lengths = [p.shape[dim] for p in pieces]
        ctx.devices = [p.device for p in pieces]
        shape = list(pieces[0].shape)
        shape[dim] = sum(ctx.lengths)
        joined = torch.empty(shape, dtype=pieces[0].dtype, device=target)
        for place, piece in zip(joined.split(ctx.lengths, dim), pieces, strict=True):
            place.copy_(piece)
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:  # type: ignore[override]
        pieces = zip(gradient.split(ctx.lengths, ctx.dim), ctx.devices, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(piece.to(device) if needed else None for piece, device, needed in pieces)
