"""Computing one process's value from the ranks' numbers in a record. Even a rank that sent none can do so."""

from collections.abc import Hashable, Sequence
from math import nan
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.device_numbers import Total
from lightning_lockstep.comm.records import Field, Part, Parts, summed
from lightning_lockstep.losses.guesses.counts import Verdicts
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.replay.formula import Leaf, Term
from lightning_lockstep.losses.replay.pairs import as_number, sum_and_weight, total_of
from lightning_lockstep.losses.replay.values import MAY_COUNT, SLOT_SIZE, STACKED, Slot, TermHead, TermName
from lightning_lockstep.losses.tags import Evidence, Join

_TOLERANCE = 1e-9  # The ranks' numbers count as equal if their variance is below this times their square.
_OVER_RANKS: dict[Join, Any] = {Join.MAX: torch.amax, Join.MIN: torch.amin, Join.LOGSUMEXP: torch.logsumexp}


class JoinedLeaf(NamedTuple):
    """A leaf's value over all ranks. `divisor` is a mean's total count, or how many ranks share a maximum."""

    value: Any
    divisor: Scalar = 1.0


class JoinedTerm(NamedTuple):
    """A term's value over all ranks, times its coefficient.

    `replay_inputs` are the leaves in the form that `Term.replay` takes, and are empty for a term without instructions.
    `divisor` is the total weight of the ranks that have the term.
    """

    value: Scalar
    leaves: list[JoinedLeaf]
    replay_inputs: list[Any]
    divisor: Scalar


class GlobalValue(NamedTuple):
    """One process's value. `exact` has the terms that were replayed, and any other has counted by samples.

    `divisor` is the ranks' total `weight`, or 1 where that is 0.
    """

    value: Scalar
    weight: Scalar
    divisor: Scalar
    exact: dict[Term, JoinedTerm]
    remarks: list[Remark]


class _SentSlot(NamedTuple):
    """The ranks' sum of a `Slot`. `same` is the number that all of them gave, or None if they gave different ones."""

    total: Total
    same: float | None
    evidence: Evidence


class _SentTerm:
    """The sum of what the ranks have sent for one term."""

    def __init__(self, name: TermName, parts: Parts) -> None:
        self.name = name
        self.parts = parts
        self.ranks = 0
        for part in parts[name]:
            self.ranks += part.ranks
        numbers = summed(parts, name)
        start = len(TermHead._fields)
        head = TermHead(*numbers[:start])
        self.is_void = head.is_void == self.ranks
        self.is_per_sample = head.is_per_sample > 0
        self.slots: list[_SentSlot] = []
        for place, first in enumerate(range(start, len(numbers), SLOT_SIZE)):
            self.slots.append(self._read(place, numbers[first : first + SLOT_SIZE]))

    def _read(self, place: int, numbers: list[float]) -> _SentSlot:
        name = self.name
        size = len(Slot._fields)
        weighted_value, weight, same, squares = Slot(*numbers[:size])
        total = Total(weighted_value, weight, weight or 1.0, weighted_value / (weight or 1.0), weight == 0)
        if found := self.parts.get(TermName(name.owner, name.term, place)):
            total = total_of([*found, Part(Field(name, 2), None, total)] if weight else found)
        differ = squares * self.ranks > same * same * (1 + _TOLERANCE)
        return _SentSlot(total, None if differ else same / self.ranks, Evidence(*numbers[size:]))


class Joiner:
    """All ranks join the same values. Tails are replayed on `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._verdicts = Verdicts()

    def join(self, name: Hashable, rests: Sequence[Part], parts: Parts) -> GlobalValue:
        """Join the value of this `name`. `rests` are the parts of that name, one from each `LocalValue.fields`."""
        rest = total_of(rests)
        remarks: list[Remark] = []
        ranks = 0
        most_terms = 0
        for part in rests:
            spec: Any = part.field.spec
            remarks += spec.remarks
            ranks += part.ranks
            most_terms = max(most_terms, spec.terms)

        terms = []
        for each in parts if most_terms else ():
            if type(each) is TermName and each.slot is None and each.owner == name:
                sent = _SentTerm(each, parts)
                # A step may return a sum over nothing in the place of a term for which it has no data.
                if sent.ranks == ranks or not sent.is_void:
                    terms.append(sent)

        value = rest.mean
        exact = {}
        for sent in terms:
            joined = None
            if sent.ranks < ranks:
                remarks.append(Remark(Reason.MISSING, sent.name.term.place))
            # A term that only some ranks have is still replayed, unless it is a mean over all samples, or no rank has
            # all the terms. Then the terms are alternatives, as in the branches of an `if`, and each counts by its
            # ranks' samples.
            if sent.ranks == ranks or not (sent.is_per_sample or most_terms < len(terms)):
                joined = self._term(sent, remarks)
            if joined is not None:
                exact[sent.name.term] = joined
            its_value = sent.slots[0].total.weighted_sum / rest.divisor if joined is None else joined.value
            value = its_value if isinstance(value, float) and value == 0 else value + its_value
        return GlobalValue(value, rest.weight, rest.divisor, exact, remarks)

    def _as_replay_input(self, leaf: Leaf, value: Any) -> Any:
        """A joined leaf with the type, shape and device that its term's instructions expect."""
        if leaf.join in (Join.NUMBER, Join.FLOOR, *MAY_COUNT):
            return value
        if isinstance(value, float):
            is_whole = not leaf.dtype.is_floating_point
            dtype = torch.int64 if is_whole and leaf.dtype != torch.bool else leaf.dtype
            return torch.full(leaf.shape, round(value) if is_whole else value, dtype=dtype, device=self.device)
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value).to(self.device, non_blocking=True)
        if not leaf.dtype.is_floating_point:
            value = value.round().to(torch.bool if leaf.dtype == torch.bool else torch.int64)
        return value if value.shape == leaf.shape else value.reshape(leaf.shape)

    def _term(self, sent: _SentTerm, remarks: list[Remark]) -> JoinedTerm | None:
        """Join a term's leaves and replay it. None if that cannot be done, and it must count by samples."""
        term = sent.name.term
        if (coefficient := sent.slots[0].same) is None:
            remarks.append(Remark(Reason.DIFFERS, term.place))
            return None
        leaves = []
        for slot in range(1, len(sent.slots)):
            if (leaf := self._leaf(sent, slot, remarks)) is None:
                return None
            leaves.append(leaf)

        value = leaves[0].value
        replay_inputs = []
        if term.instructions:
            replay_inputs = [
                self._as_replay_input(leaf, joined.value) for leaf, joined in zip(term.leaves, leaves, strict=True)
            ]
            try:
                value = term.replay(replay_inputs)
            # All ranks have these numbers, so all fail alike.
            except (RuntimeError, TypeError, IndexError, ValueError):
                remarks.append(Remark(Reason.HIDDEN, term.place))
                return None
        value = as_number(value, self.device.type != "cpu")
        return JoinedTerm(
            value if coefficient == 1 else value * coefficient, leaves, replay_inputs, sent.slots[0].total.divisor
        )

    def _leaf(self, sent: _SentTerm, slot: int, remarks: list[Remark]) -> JoinedLeaf | None:
        """Join the leaf in this slot. None if the ranks disagree on it in a way that rules out a replay."""
        term = sent.name.term
        (total, same, evidence) = sent.slots[slot]
        leaf = term.leaves[slot - 1]
        if leaf.join in MAY_COUNT:
            is_count, doubt = self._verdicts.decide((term, slot), sent.ranks, same, evidence)
            if doubt is not None:
                remarks.append(Remark(doubt, leaf.place))
            if is_count and evidence.units:  # If the count is 0 on all ranks, the number is a floor like `max(n, 1)`.
                return JoinedLeaf(evidence.units if leaf.join is Join.COUNT else 1 / evidence.units)
        if same is None:
            remarks.append(Remark(Reason.DIFFERS, leaf.place or term.place))
            if sent.is_per_sample or leaf.join not in (Join.SUM, Join.MEAN):
                return None

        if leaf.join is Join.SUM:
            return JoinedLeaf(total.weighted_sum)
        if leaf.join is Join.MEAN:  # A mean over nothing is NaN, as in one process.
            if isinstance(total.is_empty, Tensor):
                return JoinedLeaf(total.weighted_sum / total.weight, total.divisor)
            return JoinedLeaf(total.mean * nan if total.is_empty else total.mean, total.divisor)
        if leaf.join in STACKED:
            return self._extreme(leaf, sent.parts[TermName(sent.name.owner, term, slot)])
        return JoinedLeaf(total.mean)

    def _extreme(self, leaf: Leaf, by_rank: list[Part]) -> JoinedLeaf:
        as_float = leaf._replace(dtype=torch.float64)
        stack = torch.stack([self._as_replay_input(as_float, sum_and_weight(part)[0]) for part in by_rank])
        joined = _OVER_RANKS[leaf.join](stack, 0)
        return JoinedLeaf(joined, (stack == joined).sum(0))
