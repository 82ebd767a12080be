"""One process's value, from the ranks' numbers in a record. A rank needs no value of its own for this."""

from collections.abc import Hashable, Iterator, Sequence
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
from lightning_lockstep.losses.replay.values import MAY_COUNT, STACKED, RestSpec, TermName
from lightning_lockstep.losses.tags import Evidence, Join

_TOLERANCE = 1e-9  # of the variance of numbers that are equal, relative to their square
_OVER_RANKS: dict[Join, Any] = {Join.MAX: torch.amax, Join.MIN: torch.amin, Join.LOGSUMEXP: torch.logsumexp}


class JoinedLeaf(NamedTuple):
    """`divisor` is a mean's total count, or the number of ranks that share a maximum."""

    value: Any
    divisor: Scalar = 1.0


class JoinedTerm(NamedTuple):
    """`divisor` is the weight of the ranks that have the term."""

    leaves: list[JoinedLeaf]
    divisor: Scalar


class GlobalValue(NamedTuple):
    """`divisor` is the ranks' total `weight`, or 1 where that is 0. Any term that is not `exact` counts by weight."""

    value: Scalar
    weight: Scalar
    divisor: Scalar
    exact: dict[Term, JoinedTerm]
    remarks: list[Remark]


class _Differs(Exception):
    """The ranks have used different numbers in a term."""


class Joiner:
    """All ranks join the same values. `device` is where tails are replayed, which is the CPU unless numbers stay off it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._verdicts = Verdicts()

    def join(self, name: Hashable, rests: Sequence[Part], parts: Parts) -> GlobalValue:
        """`rests` are the parts of that name whose fields have a `RestSpec`."""
        rest = total_of(rests)
        specs: list[RestSpec] = [part.field.spec for part in rests]  # type: ignore[misc]
        remarks = [remark for spec in specs for remark in spec.remarks]
        most_terms = max([spec.terms for spec in specs])
        if not most_terms:
            return GlobalValue(rest.mean, rest.weight, rest.divisor, {}, remarks)

        names = [each for each in parts if type(each) is TermName and each.slot is None and each.owner == name]
        ranks = sum([part.ranks for part in rests])
        givers = {each: sum([part.ranks for part in parts[each]]) for each in names}
        checks = {each: summed(parts, each) for each in names}
        # A step may return a sum over nothing in the place of a term for which it has no data.
        names = [each for each in names if not checks[each][0] == givers[each] < ranks]
        value = rest.mean
        exact = {}
        for each in names:
            numbers = checks[each]
            has_mean_over_samples = numbers[1]
            totals = _pairs_in(each, numbers, parts)
            found = None
            if givers[each] < ranks:
                remarks.append(Remark(Reason.MISSING, each.term.place))
            # Where no rank has all terms they are alternatives, and each must not count as if it were the whole.
            if givers[each] == ranks or not (has_mean_over_samples or most_terms < len(names)):
                found = self._term(each, givers[each], numbers, totals, parts, remarks)
            if found is None:
                its_value = totals[0].weighted_sum / rest.divisor
            else:
                its_value, exact[each.term] = found
            value = its_value if isinstance(value, float) and value == 0 else value + its_value
        return GlobalValue(value, rest.weight, rest.divisor, exact, remarks)

    def as_tensor(self, leaf: Leaf, value: Any) -> Any:
        """A joined leaf as its term takes it."""
        if leaf.join in (Join.NUMBER, Join.FLOOR, *MAY_COUNT):
            return value
        if isinstance(value, float):
            value = torch.full((), value, dtype=torch.float64, device=self.device)
        elif isinstance(value, np.ndarray):
            value = torch.from_numpy(value).to(self.device, non_blocking=True)
        if not leaf.dtype.is_floating_point:
            value = value.round().to(torch.bool if leaf.dtype == torch.bool else torch.int64)
        return value.reshape(leaf.shape) if leaf.shape else value

    def _term(
        self, name: TermName, ranks: int, numbers: list[float], totals: list[Total], parts: Parts, remarks: list[Remark]
    ) -> tuple[Scalar, JoinedTerm] | None:
        """A term's value with its coefficient, and its leaves. None if it must count by samples."""
        term, is_per_sample, checks = name.term, numbers[1] > 0, iter(numbers[2:])
        try:
            coefficient = _common(checks, ranks)
            if coefficient is None:
                remarks.append(Remark(Reason.DIFFERS, term.place))
                raise _Differs
            leaves = [
                self._leaf(name._replace(slot=slot), ranks, checks, totals[slot], parts, remarks, is_per_sample)
                for slot in range(1, len(totals))
            ]
        except _Differs:
            return None

        value = leaves[0].value
        if term.steps:
            given = [self.as_tensor(leaf, joined.value) for leaf, joined in zip(term.leaves, leaves, strict=True)]
            try:
                value = as_number(term.replay(given), self.device.type != "cpu")
            except (
                RuntimeError,
                TypeError,
                IndexError,
                ValueError,
            ):  # All ranks have the same numbers, and fail alike.
                remarks.append(Remark(Reason.HIDDEN, term.place))
                return None
        return value if coefficient == 1 else value * coefficient, JoinedTerm(leaves, totals[0].divisor)

    def _leaf(
        self,
        name: TermName,
        ranks: int,
        checks: Iterator[float],
        total: Total,
        parts: Parts,
        remarks: list[Remark],
        is_per_sample: bool,
    ) -> JoinedLeaf:
        assert name.slot is not None
        leaf, same = name.term.leaves[name.slot - 1], _common(checks, ranks)
        if leaf.join in MAY_COUNT:
            evidence = Evidence(*islice(checks, len(Evidence._fields)))
            is_count, doubt = self._verdicts.decide((name.term, name.slot), ranks, same, evidence)
            if doubt is not None:
                remarks.append(Remark(doubt, leaf.place))
            if is_count:
                count = evidence.units or (total.mean if leaf.join is Join.COUNT else 1.0)
                return JoinedLeaf(count if leaf.join is Join.COUNT else 1 / count)
        if same is None:
            remarks.append(Remark(Reason.DIFFERS, leaf.place or name.term.place))
            if is_per_sample or leaf.join not in (Join.SUM, Join.MEAN):
                raise _Differs
        if leaf.join is Join.SUM:
            return JoinedLeaf(total.weighted_sum)
        if leaf.join is Join.MEAN:  # A mean over nothing is NaN, as in one process.
            if isinstance(total.is_empty, Tensor):
                return JoinedLeaf(total.weighted_sum / total.weight, total.divisor)
            return JoinedLeaf(total.mean * nan if total.is_empty else total.mean, total.divisor)
        if leaf.join in STACKED:
            as_float = leaf._replace(dtype=torch.float64)
            stack = torch.stack([self.as_tensor(as_float, sum_and_weight(part)[0]) for part in parts[name]])
            joined = _OVER_RANKS[leaf.join](stack, 0)
            return JoinedLeaf(
                joined if name.term.steps else as_number(joined, not joined.is_cpu), (stack == joined).sum(0)
            )
        return JoinedLeaf(total.mean)


def _common(checks: Iterator[float], ranks: int) -> float | None:
    """The number that all ranks have given along with its square. None if they have given different ones."""
    total, squares = next(checks), next(checks)
    return None if squares * ranks > total * total * (1 + _TOLERANCE) else total / ranks


def _pairs_in(name: TermName, numbers: list[float], parts: Parts) -> list[Total]:
    """The totals of `TermNumbers.pairs`. They are at the end of the host's numbers, or have fields of their own."""
    start = len(numbers) - 2 * (len(name.term.leaves) + 1)
    totals = []
    for slot, place in enumerate(range(start, len(numbers), 2)):
        weighted_sum, weight = numbers[place : place + 2]
        if found := parts.get(TermName(name.owner, name.term, slot)):
            on_host = [Part(Field(name, 2), None, (weighted_sum, weight))] if weight else []
            totals.append(total_of([*found, *on_host]))
        else:
            totals.append(Total(weighted_sum, weight, weight or 1.0, weighted_sum / (weight or 1.0), weight == 0))
    return totals
