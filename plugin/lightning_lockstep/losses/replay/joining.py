"""One process's value, from the ranks' numbers in a record. A rank needs no value of its own for this."""

from collections.abc import Hashable, Sequence
from itertools import islice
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
from lightning_lockstep.losses.replay.values import MAY_COUNT, STACKED, TermName
from lightning_lockstep.losses.tags import Evidence, Join

_TOLERANCE = 1e-9  # of the variance of numbers that are equal, relative to their square
_OVER_RANKS: dict[Join, Any] = {Join.MAX: torch.amax, Join.MIN: torch.amin, Join.LOGSUMEXP: torch.logsumexp}


class JoinedLeaf(NamedTuple):
    """`divisor` is a mean's total count, or the number of ranks that share a maximum."""

    value: Any
    divisor: Scalar = 1.0


class JoinedTerm(NamedTuple):
    """`value` has the coefficient in it, and `divisor` is the weight of the ranks that have the term.

    `given` has the leaves as the term's steps take them, if it has any.
    """

    value: Scalar
    leaves: list[JoinedLeaf]
    given: list[Any]
    divisor: Scalar


class GlobalValue(NamedTuple):
    """`divisor` is the ranks' total `weight`, or 1 where that is 0. Any term that is not `exact` counts by weight."""

    value: Scalar
    weight: Scalar
    divisor: Scalar
    exact: dict[Term, JoinedTerm]
    remarks: list[Remark]


class _SentTerm:
    """The sum of what the ranks have sent for one term, as `values` lays it out."""

    def __init__(self, name: TermName, parts: Parts) -> None:
        self.name = name
        self.parts = parts
        self.ranks = 0
        for part in parts[name]:
            self.ranks += part.ranks
        numbers = summed(parts, name)
        self.is_void = numbers[0] == self.ranks
        self.is_per_sample = numbers[1] > 0
        self._checks = iter(numbers[2:])
        self.pairs: list[Total] = []
        for slot, place in enumerate(range(len(numbers) - 2 * len(name.term.leaves) - 2, len(numbers), 2)):
            total, weight = numbers[place : place + 2]
            if found := parts.get(TermName(name.owner, name.term, slot)):
                on_host = [Part(Field(name, 2), None, (total, weight))] if weight else []
                self.pairs.append(total_of([*found, *on_host]))
            else:
                self.pairs.append(Total(total, weight, weight or 1.0, total / (weight or 1.0), weight == 0))

    def next_common(self) -> float | None:
        """The next number that all ranks must share. None if they have given different ones."""
        total, squares = next(self._checks), next(self._checks)
        return None if squares * self.ranks > total * total * (1 + _TOLERANCE) else total / self.ranks

    def next_evidence(self) -> Evidence:
        return Evidence(*islice(self._checks, len(Evidence._fields)))


class Joiner:
    """All ranks join the same values. Tails are replayed on `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._verdicts = Verdicts()

    def join(self, name: Hashable, rests: Sequence[Part], parts: Parts) -> GlobalValue:
        """`rests` are the parts of that name whose fields have a `RestSpec`."""
        rest = total_of(rests)
        remarks: list[Remark] = []
        ranks = most_terms = 0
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

        value, exact = rest.mean, {}
        for sent in terms:
            joined = None
            if sent.ranks < ranks:
                remarks.append(Remark(Reason.MISSING, sent.name.term.place))
            # Where no rank has all terms they are alternatives, and each must not count as if it were the whole.
            if sent.ranks == ranks or not (sent.is_per_sample or most_terms < len(terms)):
                joined = self._term(sent, remarks)
            if joined is not None:
                exact[sent.name.term] = joined
            its_value = sent.pairs[0].weighted_sum / rest.divisor if joined is None else joined.value
            value = its_value if isinstance(value, float) and value == 0 else value + its_value
        return GlobalValue(value, rest.weight, rest.divisor, exact, remarks)

    def _as_given(self, leaf: Leaf, value: Any) -> Any:
        """A joined leaf as its term takes it."""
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
        """None if it must count by samples."""
        term = sent.name.term
        if (coefficient := sent.next_common()) is None:
            remarks.append(Remark(Reason.DIFFERS, term.place))
            return None
        leaves = []
        for slot in range(1, len(sent.pairs)):
            if (leaf := self._leaf(sent, slot, remarks)) is None:
                return None
            leaves.append(leaf)

        value, given = leaves[0].value, []
        if term.steps:
            given = [self._as_given(leaf, joined.value) for leaf, joined in zip(term.leaves, leaves, strict=True)]
            try:
                value = term.replay(given)
            except (RuntimeError, TypeError, IndexError, ValueError):  # All ranks have these numbers, and fail alike.
                remarks.append(Remark(Reason.HIDDEN, term.place))
                return None
        value = as_number(value, self.device.type != "cpu")
        return JoinedTerm(value if coefficient == 1 else value * coefficient, leaves, given, sent.pairs[0].divisor)

    def _leaf(self, sent: _SentTerm, slot: int, remarks: list[Remark]) -> JoinedLeaf | None:
        term, total, same = sent.name.term, sent.pairs[slot], sent.next_common()
        leaf = term.leaves[slot - 1]
        if leaf.join in MAY_COUNT:
            evidence = sent.next_evidence()
            is_count, doubt = self._verdicts.decide((term, slot), sent.ranks, same, evidence)
            if doubt is not None:
                remarks.append(Remark(doubt, leaf.place))
            if is_count and evidence.units:  # With no units at all, each rank's number is a floor.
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
        stack = torch.stack([self._as_given(as_float, sum_and_weight(part)[0]) for part in by_rank])
        joined = _OVER_RANKS[leaf.join](stack, 0)
        return JoinedLeaf(joined, (stack == joined).sum(0))
