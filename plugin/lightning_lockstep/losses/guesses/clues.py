"""What a step has read out of tensors into Python, such as `len(x)` or `mask.sum().item()`.

Nothing can follow a value there. But when a Python number goes back into torch, these clues may tell what it is.
"""

import re
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lockstep.losses.calls import Call, leaves_in
from lightning_lockstep.losses.guesses.batch_axis import BatchSizes
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.sites import Site, calling_site
from lightning_lockstep.losses.tags import Node, Opaque, Operation, Rows, Shared, Tag, without_graph

SIZE_READS = {"shape", "size", "__len__", "numel", "nelement"}
ESCAPES = {"item", "__float__", "__int__", "tolist", "numpy", "__array__", "__bool__"}
EPSILON = 1e-3  # the most that a step adds to a count to keep it from 0

_WORLD_SIZE = re.compile(r"world|devices|gpus|ranks|replicas|processes", re.IGNORECASE)
_MOST_ESCAPES = 16
_MOST_IN_CHECKSUM = 1024

Shape = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's sizes, and which of its axes hold samples


class Escape(NamedTuple):
    """A part of a tail that the step has read into Python. `number` is None if it was only compared, as in an `if`."""

    node: Node | Opaque
    number: float | None


@dataclass
class Clues:
    """The clues of one step.

    Attributes:
        constants: By site, the last number that was clearly not made of a batch size. It outlasts the step.
        may_have_totals: The user's code has all-reduced a number before this step, which may be a count.
        read: The sizes that the step has asked for.
        reduced: The sizes of the tensors that it has reduced over the batch.
        escapes: The latest parts of tails that it has read.
        totals: The numbers that it has read from the results of its own collectives.
        has_communicated: It has called torch.distributed.
        has_taken_last: A Python loop has reached the last sample, so its sum is taken to cover them all.
        has_left_torch: The step has read rows or a reduction into Python.
        checksum: A checksum of the floats that have gone into rows since then. If it differs by rank, they were
            statistics of the rank's own samples.
        detour: The remark to make if rows have gone through Python or NumPy and come back.
    """

    sizes: BatchSizes
    ranks: int
    constants: dict[Site, float]
    may_have_totals: bool = False
    read: set[Shape] = field(default_factory=set)
    reduced: set[Shape] = field(default_factory=set)
    escapes: list[Escape] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)
    has_communicated: bool = False
    has_taken_last: bool = False
    has_left_torch: bool = False
    checksum: float = 0.0
    detour: Remark | None = None
    _rows_left_at: str | None = None

    # Taking note

    def note_size(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tag: Tag) -> None:
        tensor = args[0]
        if tensor.is_nested:
            return
        shape = tensor.shape
        axes = tag.axes if isinstance(tag, Rows) else ()
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if name == "__len__":
            dim = 0
        if dim is not None:
            self.read.add(((shape[dim],), (0,) if dim % len(shape) in axes else ()))
        elif name in ("numel", "nelement"):
            self.read.add(((tensor.numel(),), (0,) if axes else ()))
        else:
            self.read.add((shape, axes))

    def assume_size_is_read(self) -> None:
        """Note that the step has read the batch size where that cannot be seen, as in the `len` of a list."""
        self.read.update(((size,), (0,)) for size in self.sizes.real_fractions)

    def note_escape(self, name: str, tag: Tag, result: Any) -> None:
        is_number = type(result) in (int, float)
        if isinstance(tag, Rows) and name in ("tolist", "numpy", "__array__"):
            self._rows_left_at = self._rows_left_at or calling_site().place
            self.sizes.has_loose_data = True
            self.has_left_torch = True
        elif isinstance(tag, Operation) and name == "__bool__":
            self.escapes += [Escape(each, None) for each in tag.inputs if each.holds_sum and each.value.numel() == 1]
        elif isinstance(tag, Node | Opaque) and is_number:
            self.escapes.append(Escape(without_graph(tag) if isinstance(tag, Node) else tag, result))
            self.has_left_torch = True
        elif tag in (Shared.SENT, Shared.AVERAGED) and is_number:
            self.totals.append(result if tag is Shared.SENT else result * self.ranks)
        del self.escapes[:-_MOST_ESCAPES]

    def add_to_checksum(self, call: Call, result: Tensor, has_rows: bool) -> None:
        """Add a call's floats and small NumPy arrays. They may be statistics of the batch, such as class weights."""
        is_new = call.name in ("tensor", "as_tensor") and self.sizes.rows_by_size(result) is None
        if not (has_rows or is_new or call.name == "to"):
            return
        for value in leaves_in((call.args, call.kwargs)):
            if isinstance(value, Tensor):
                is_statistic = (
                    call.tag_of(value) is None and value.numel() <= _MOST_IN_CHECKSUM and _is_from_numpy(value)
                )
                value = value.detach().numpy() if is_statistic else None
            if isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f":
                sizes = np.nan_to_num(np.abs(value), posinf=0).ravel()
                self.checksum += float(sizes @ np.sqrt(np.arange(1, len(sizes) + 1)))

    def rows_from_python(self, tensor: Tensor) -> Rows | None:
        """The tag of a tensor made from Python data. It has rows if it has their size, and some have left torch."""
        if self._rows_left_at is None or (rows := self.sizes.rows_by_size(tensor)) is None:
            return None
        if tensor.is_floating_point():
            self.detour = Remark(Reason.HIDDEN, self._rows_left_at)
        return rows

    def note_index_from_python(self) -> None:
        """If rows have left torch, samples may have been picked by comparing them there."""
        if self._rows_left_at is not None:
            self.detour = Remark(Reason.HIDDEN, self._rows_left_at)

    def note_rows_from_numpy(self, tensor: Tensor) -> None:
        if self._rows_left_at is not None and _is_from_numpy(tensor):
            self.rows_from_python(tensor)

    # Explaining a number

    @property
    def has_read_size(self) -> bool:
        return any(axes for _, axes in self.read)

    @property
    def sums_read(self) -> list[float]:
        sums = (each.number for each in self.escapes if isinstance(each.node, Node) and each.node.holds_sum)
        return [number for number in sums if number is not None]

    def is_size(self, number: float) -> bool:
        """Whether the number is the batch size or another count of the batch, alone or times other axes' lengths."""
        sizes = {*self.sizes.real_fractions, *self.sizes.counts}
        others = {size for shape, _ in self.read for size in shape}
        for shape, axes in self.read | self.reduced:
            for axis in axes:
                ends = range(axis + 1, len(shape) + 1)
                sizes.update(prod(shape[start:end]) for start in range(axis + 1) for end in ends)
                sizes.update(shape[axis] * size for size in (*shape, *others))
        return round(number) in sizes and abs(number - round(number)) < EPSILON

    def is_world_size(self, number: object, site: Site) -> bool:
        """Whether a number is the world size. It must equal that, and the code around it must deal with ranks."""
        is_equal = type(number) is int and number == self.ranks > 1 and number not in site.literals
        return is_equal and (self.has_communicated or _WORLD_SIZE.search(site.names_around) is not None)

    def divides_by_world_size(self, number: object, site: Site) -> bool:
        """Like `is_world_size`, but the divisor itself must be named so, since it may be an equal batch size."""
        return (
            type(number) is int
            and number == self.ranks
            and _WORLD_SIZE.search(site.names.rstrip().rpartition(" ")[2]) is not None
        )

    def is_share(self, number: object, site: Site) -> bool:
        """Whether a factor may be this rank's part of a total that the step has all-reduced."""
        return bool(self.totals) and number not in site.literals and _WORLD_SIZE.search(site.names_around) is not None

    def escaped_as(self, number: object) -> Node | Opaque | None:
        """The node that this very object was read from. It goes by identity, since an equal number may be unrelated."""
        for escape in reversed(self.escapes):
            if escape.number is number:
                return escape.node
        return None

    def was_compared(self, node: Node) -> bool:
        return any(escape.node is node and escape.number is None for escape in self.escapes)

    def floored(self, number: float) -> Node | None:
        """The count that `number` has replaced, as the 1 does in `max(1, mask.sum())` when the sum is 0."""
        compared = (escape.node for escape in reversed(self.escapes) if escape.number is None and number <= 1)
        return next((node for node in compared if isinstance(node, Node) and node.value <= number), None)


def _is_from_numpy(tensor: Tensor) -> bool:
    """The recorder does not see `torch.from_numpy`, but its result can be told by memory that cannot be resized."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and not tensor.untyped_storage().resizable()
