"""A value on one rank, or on one part of a batch, as the numbers that stand for it in a record.

Whatever counts by samples is the value's *rest*, and is sent as one pair of a value and a weight. Each term has a field
of its own on the host. That holds a `TermHead`, then a `Slot` for the term's own value, and then one for each leaf.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.records import Field
from lightning_lockstep.losses.remarks import Remark
from lightning_lockstep.losses.replay.formula import Formula, OwnTerm, Term
from lightning_lockstep.losses.replay.pairs import as_number, as_numbers, pair_field
from lightning_lockstep.losses.tags import FOR_DDP, Evidence, Join, Number, Reduction
from lightning_lockstep.losses.weighting import nonzero

STACKED = (Join.MAX, Join.MIN, Join.LOGSUMEXP)  # These cannot be added up, so each rank has a place of its own.
MAY_COUNT = (Join.COUNT, Join.INVERSE)


class RestSpec(NamedTuple):
    """What travels with the rest of a value.

    `label` is for the caller's own use, `part` numbers the parts of a split batch, and `terms` counts the value's
    terms.
    """

    label: Hashable
    part: int
    terms: int
    remarks: tuple[Remark, ...]


class TermName(NamedTuple):
    """Names a term's field. With a `slot`, it names the separate field that this slot's value travels in."""

    owner: Hashable
    term: Term
    slot: int | None = None


class TermHead(NamedTuple):
    is_void: float  # It is a sum over nothing.
    is_per_sample: float


class Slot(NamedTuple):
    """One value of a term in a record, which is followed there by the fields of an `Evidence`.

    A value that is a vector, is on a device or cannot be added up travels in a separate field, and has a weight of 0
    here.

    `same` is a number that must be equal on all ranks, which the sums of it and of its square show. It is the term's
    coefficient in the first slot, and a constant's value or a reduction's checksum in the others.
    """

    weighted_value: float
    weight: float
    same: float
    same_squared: float


SLOT_SIZE = len(Slot._fields) + len(Evidence._fields)


class _OwnSlot(NamedTuple):
    """A slot before it is packed. A `weight` of None stands for the rank's own, which is `LocalValue.weight`."""

    value: Any
    weight: Scalar | None
    same: float = 0.0
    evidence: Evidence = Evidence()


class _TermNumbers(NamedTuple):
    term: Term
    head: TermHead
    slots: list[_OwnSlot]


class LocalValue(NamedTuple):
    """One rank's value as numbers, with no graph. What is not in `terms` is in `rest`, and counts by `weight`."""

    value: Scalar
    weight: Scalar
    rest: Scalar
    terms: Sequence[_TermNumbers] = ()
    remarks: tuple[Remark, ...] = ()

    @classmethod
    def plain(cls, value: Scalar, weight: Scalar) -> "LocalValue":
        return cls(value, weight, value)

    @classmethod
    def of(cls, value: Scalar, weight: Scalar, formula: Formula, stays_on_device: bool) -> "LocalValue":
        rest = value
        if formula.terms:
            rest = 0.0
            for coefficient, part in formula.rest:
                rest = rest + coefficient * as_number(part, stays_on_device)
        terms = [_numbers_of(own, stays_on_device) for own in formula.terms]
        return cls(value, weight, rest, terms, tuple(formula.remarks))

    def fields(self, name: Hashable, label: Hashable = None, part: int = 0) -> dict[Field, Any]:
        """The value's fields for a record. The parts of a split batch are joined as ranks are, so each has a number."""
        fields = pair_field(name, RestSpec(label, part, len(self.terms), self.remarks), self.rest, self.weight)
        for term, head, slots in self.terms:
            numbers = [*head]
            for place, (value, weight, same, evidence) in enumerate(slots):
                weight = self.weight if weight is None else weight
                is_stacked = place > 0 and term.leaves[place - 1].join in STACKED
                if is_stacked or isinstance(weight, torch.Tensor) or not isinstance(value, float):
                    fields |= pair_field(TermName(name, term, place), part, value, weight, is_stacked)
                    weight = 0.0
                numbers += (*Slot(value * weight if weight else 0.0, weight, same, same * same), *evidence)
            fields[Field(TermName(name, term), len(numbers), part)] = numbers
        return fields


def own_mean(parts: Sequence[LocalValue]) -> Scalar:
    """The weighted mean over a split batch's parts, which a rank can show until the ranks' values are joined."""
    total: Scalar = 0.0
    for part in parts:
        if isinstance(part.weight, torch.Tensor):
            total = total + torch.where(part.weight > 0, part.value * part.weight, 0.0)
        elif part.weight:
            total = total + part.value * part.weight
    return total / nonzero(sum(part.weight for part in parts))


def _numbers_of(own: OwnTerm, stays_on_device: bool) -> _TermNumbers:
    first = own.leaves[0]
    value = as_number(own.value, stays_on_device)
    slots = [_OwnSlot(value if own.coefficient == 1 else value * own.coefficient, None, same=own.coefficient)]
    is_per_sample = False
    for leaf in own.leaves:
        slots.append(_slot_of(leaf, value if leaf.value is own.value else None, stays_on_device))
        is_per_sample |= leaf.is_per_sample
    is_void = not own.term.instructions and first.holds_sum and first.is_empty
    return _TermNumbers(own.term, TermHead(is_void, is_per_sample), slots)


def _slot_of(leaf: Any, known: Scalar | None, stays_on_device: bool) -> _OwnSlot:
    """`known` is the leaf's value as a number, if the caller has read that already."""
    if isinstance(leaf, Number):
        if leaf.join is Join.FLOOR:  # Only the ranks that have used the floor know its value.
            return _OwnSlot(float(leaf.value), float(leaf.value > 0))
        return _OwnSlot(float(leaf.value), 1.0, leaf.value, leaf.evidence)
    numbers = as_numbers(leaf.value, stays_on_device) if known is None else known
    if isinstance(leaf, Reduction):
        return _OwnSlot(numbers, 1.0 if leaf.join in STACKED else leaf.count, leaf.checksum)
    if leaf.join is Join.MEAN:
        return _OwnSlot(numbers, 1.0 if leaf.opaque == FOR_DDP else None)
    if isinstance(numbers, torch.Tensor):  # Comparing it would make the host wait.
        return _OwnSlot(numbers, 1.0)
    return _OwnSlot(numbers, 1.0, float(np.dot(np.atleast_1d(numbers), np.arange(1, leaf.value.numel() + 1))))
