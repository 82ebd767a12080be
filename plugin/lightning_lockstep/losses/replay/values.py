"""A value on one rank, or on one part of a batch, as the numbers that stand for it in a record.

The part that counts by samples is one pair of a value and a weight. Each term has a field of its own on the host:

- whether it is a sum over nothing, and whether it holds a mean over samples;
- its coefficient and the square of that, from whose sums any rank can see if all had the same;
- for each leaf, a number that must be the same and its square, and then any `Evidence` of a count;
- a pair for the term's own value, and one for each leaf. A pair that does not fit there has a field of its own.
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
from lightning_lockstep.losses.tags import Join, Number, Opaque, Reduction
from lightning_lockstep.losses.weighting import nonzero

STACKED = (Join.MAX, Join.MIN, Join.LOGSUMEXP)  # These cannot be added up, so each rank has a place of its own.
MAY_COUNT = (Join.COUNT, Join.INVERSE)


class RestSpec(NamedTuple):
    """What travels with the part of a value that counts by samples. `label` is the caller's."""

    label: Hashable
    part: int
    terms: int
    remarks: tuple[Remark, ...]


class TermName(NamedTuple):
    """Names a term's field, or with a `slot` that of one of its pairs."""

    owner: Hashable
    term: Term
    slot: int | None = None


class _TermNumbers(NamedTuple):
    """A weight of None in `pairs` stands for the rank's."""

    term: Term
    checks: list[float]
    pairs: list[tuple[Any, Scalar | None]]


class LocalValue(NamedTuple):
    """It holds no graph. Whatever is not in `terms` is in `rest`, which counts by `weight`."""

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
        rest: Scalar = 0.0 if formula.terms else value
        for coefficient, part in formula.rest if formula.terms else ():
            rest = rest + coefficient * as_number(part, stays_on_device)
        terms = [_numbers_of(own, stays_on_device) for own in formula.terms]
        return cls(value, weight, rest, terms, tuple(formula.remarks))

    def fields(self, name: Hashable, label: Hashable = None, part: int = 0) -> dict[Field, Any]:
        """For a record. The parts of a batch that one rank has run in turn join as ranks do, so each has its number."""
        fields = pair_field(name, RestSpec(label, part, len(self.terms), self.remarks), self.rest, self.weight)
        for term, checks, pairs in self.terms:
            numbers = [*checks]
            for slot, (value, weight) in enumerate(pairs):
                weight = self.weight if weight is None else weight
                is_stacked = slot > 0 and term.leaves[slot - 1].join in STACKED
                if isinstance(value, float) and not (is_stacked or isinstance(weight, torch.Tensor)):
                    numbers += (value * weight if weight else 0.0, weight)
                else:
                    numbers += (0.0, 0.0)
                    fields |= pair_field(TermName(name, term, slot), part, value, weight, is_stacked)
            fields[Field(TermName(name, term), len(numbers), part)] = numbers
        return fields


def own_mean(parts: Sequence[LocalValue]) -> Scalar:
    """What a rank that has run its batch in parts can show as its own value, until the ranks' are joined."""
    total: Scalar = 0.0
    for part in parts:
        if isinstance(part.weight, torch.Tensor):
            total = total + torch.where(part.weight > 0, part.value * part.weight, 0.0)
        elif part.weight:
            total = total + part.value * part.weight
    return total / nonzero(sum(part.weight for part in parts))


def _numbers_of(own: OwnTerm, stays_on_device: bool) -> _TermNumbers:
    first, value = own.leaves[0], as_number(own.value, stays_on_device)
    is_void = not own.term.steps and first.holds_sum and first.is_empty
    checks = [is_void, False, own.coefficient, own.coefficient**2]
    pairs: list[tuple[Any, Scalar | None]] = [(value if own.coefficient == 1 else value * own.coefficient, None)]
    for leaf in own.leaves:
        checks[1] |= leaf.is_per_sample
        weight: Scalar | None = 1.0
        same = 0.0
        numbers: Any
        if isinstance(leaf, Number):
            numbers = float(leaf.value)
            same = 0.0 if leaf.join is Join.FLOOR else numbers
            weight = 0.0 if leaf.join is Join.FLOOR and numbers == 0 else 1.0
        else:
            numbers = value if leaf.value is own.value else as_numbers(leaf.value, stays_on_device)
            if isinstance(leaf, Reduction):
                same = leaf.setting
                weight = 1.0 if leaf.join in STACKED else leaf.count
            elif leaf.join is Join.MEAN and leaf.opaque != Opaque(None):
                weight = None
            elif leaf.join is Join.CONSTANT and not isinstance(numbers, torch.Tensor):
                same = float(np.dot(np.atleast_1d(numbers), np.arange(1, leaf.value.numel() + 1)))
        checks += (same, same * same, *(leaf.evidence if leaf.join in MAY_COUNT else ()))
        pairs.append((numbers, weight))
    return _TermNumbers(own.term, checks, pairs)
