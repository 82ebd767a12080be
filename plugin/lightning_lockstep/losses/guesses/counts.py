"""Whether a Python number is a constant, or counts this rank's data as `len(x)` does. A count is added up over ranks.

A number has no history, so each rank gathers evidence, and the verdict follows once the ranks have compared numbers.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import exp, isclose, prod
from typing import NamedTuple

from lightning_lockstep.losses.guesses.batch_axis import BatchSizes
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.sites import Site
from lightning_lockstep.losses.tags import Evidence, Join, Node, Number, Opaque

_EPSILON = 1e-3  # the most that a step adds to a count to keep it from 0
# A number that only equals the batch size or the number of ranks is a coincidence, unless the code has such a name.
_SIZE = re.compile(r"\b(len|shape|numel|n|N|B|bs|bsz|num_graphs)\b|size|samples")
_WORLD_SIZE = re.compile(r"world|devices|gpus|ranks|replicas|processes", re.IGNORECASE)
_LARGEST_ROOT = 1e5
_LARGEST_LOGARITHM = 25

Shape = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's sizes, and which of its axes go by samples


class Escape(NamedTuple):
    """A part of a tail that the step has turned into a Python number. That is None if it was only compared."""

    node: Node | Opaque
    number: float | None


@dataclass
class Clues:
    """What a step has done so far that can explain a number.

    `constants` outlasts the step. It has the numbers that have shown at their sites that they are no batch size.
    """

    sizes: BatchSizes
    ranks: int
    constants: dict[Site, float]
    read: set[Shape] = field(default_factory=set)  # by the step, through `len`, `shape`, `size` or `numel`
    reduced: set[Shape] = field(default_factory=set)
    escapes: list[Escape] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)  # It has read these off its own collectives.
    has_communicated: bool = False

    def is_world_size(self, number: float, site: Site) -> bool:
        is_meant = self.has_communicated or _WORLD_SIZE.search(site.names_around) is not None
        return type(number) is int and number == self.ranks > 1 and number not in site.literals and is_meant

    def is_share(self, number: float, site: Site) -> bool:
        """Whether a factor may be this rank's part of a total that the step has all-reduced."""
        return bool(self.totals) and number not in site.literals and _WORLD_SIZE.search(site.names_around) is not None

    def is_size(self, number: float) -> bool:
        """Whether it is the length of the batch's axis, times that of some others."""
        sizes = {*self.sizes.own_parts, *self.sizes.counts}
        others = {size for shape, _ in self.read for size in shape}
        for shape, axes in self.read | self.reduced:
            for axis in axes:
                ends = range(axis + 1, len(shape) + 1)
                sizes.update(prod(shape[start:end]) for start in range(axis + 1) for end in ends)
                sizes.update(shape[axis] * size for size in (*shape, *others))
        return round(number) in sizes and abs(number - round(number)) < _EPSILON

    @property
    def has_read_size(self) -> bool:
        return any(axes for _, axes in self.read)

    @property
    def has_read_numbers(self) -> bool:
        return bool(self.escapes) and any(escape.number is not None for escape in self.escapes)

    def assume_size_is_read(self) -> None:
        """Where that cannot be seen, as for the length of a list."""
        self.read.update(((size,), (0,)) for size in self.sizes.own_parts)

    def escaped_as(self, number: object) -> Node | Opaque | None:
        """The node that this very number was read from."""
        return next((escape.node for escape in reversed(self.escapes) if escape.number is number), None)

    def floored(self, number: float) -> Node | None:
        """The count that `number` stands in for, as the 1 does in `max(1, mask.sum())`."""
        compared = (escape.node for escape in reversed(self.escapes) if escape.number is None)
        return next((node for node in compared if isinstance(node, Node) and node.value <= number <= 1), None)

    def was_compared(self, node: Node) -> bool:
        return any(escape.node is node and escape.number is None for escape in self.escapes)

    def constant(self, number: float, site: Site, is_factor: bool) -> Number:
        """For a number that is not next to a sum. It may still be a batch size, or the root or logarithm of one."""
        may_count = False
        if is_factor:
            is_meant = _SIZE.search(site.names) is not None and (number > 1 or self.has_read_size)
            may_count = number in self.sizes.own_parts and is_meant
            may_count |= type(number) is int and number > 1 and any(each.number == number for each in self.escapes)
        may_count |= self._is_made_of_size(number)
        if not may_count:
            self.constants[site] = number
        is_unsure = may_count and self.constants.get(site) != number
        remark = Remark(Reason.TAKEN_FOR_CONSTANT, site.place) if is_unsure else None
        return Number(value=number, is_literal=False, remark=remark)

    def summand(self, number: int, site: Site) -> Number:
        """For a number that is added to a sum, as in `mask.numel() - mask.sum()`."""
        is_size = self.has_read_size and self.is_size(number)
        evidence = Evidence(number * self.sizes.kept, may_count=is_size, looks_like_count=is_size and number > 1)
        return Number(value=number, join=Join.COUNT, place=site.place, evidence=evidence)

    def divisor(self, number: float, site: Site, is_divided: bool, is_inverse: bool) -> Number:
        """For a number that divides a sum, or multiplies it if it `is_inverse`."""
        evidence = Evidence() if is_divided else self._evidence(1 / number if is_inverse else number, is_inverse)
        remark = None if evidence.looks_like_count else self.constant(number, site, is_factor=False).remark
        if is_inverse and not is_divided and type(number) is int and number == self.ranks > 1:
            remark = Remark(Reason.TAKEN_FOR_CONSTANT, site.place)
        return Number(
            value=number,
            join=Join.INVERSE if is_inverse else Join.COUNT,
            place=site.place,
            evidence=evidence._replace(units=evidence.units * self.sizes.kept),
            is_per_sample=not self.escapes,
            remark=remark,
        )

    def _is_made_of_size(self, number: float) -> bool:
        if not (self.has_read_size and 0 < number < _LARGEST_ROOT) or number == int(number):
            return False
        made = [number**2, *((exp(number), 2**number) if number < _LARGEST_LOGARITHM else ())]
        return any(round(each) > 1 and isclose(each, round(each)) and self.is_size(each) for each in made)

    def _evidence(self, number: float, is_inverse: bool) -> Evidence:
        count = Evidence(units=number, may_count=1, looks_like_count=1)
        escaped = [each.number for each in self.escapes if each.number is not None and _is_sum(each.node)]
        if any(isclose(number, total, rel_tol=1e-6) for total in self.totals):
            return Evidence()
        if any(isclose(number * self.ranks, total, rel_tol=1e-6) for total in self.totals):
            return count
        if any(abs(number - each) < _EPSILON for each in escaped if each):
            return count
        is_size = self.is_size(number) and round(number) > 0
        if number <= 1 and not is_inverse and (0 in escaped or (self.is_size(0) and not is_size)):
            return count._replace(units=0)
        if is_size and (self.has_read_size or round(number) in self.sizes.counts):
            return count
        if is_inverse:
            return Evidence()
        if self.has_communicated or (self.has_read_size and self.is_size(number / 2)):
            return count

        is_whole = abs(number - round(number)) < _EPSILON and round(number) > 0
        is_another_size = any(number in shape for shape, _ in self.read | self.reduced)
        is_likely = is_whole and (is_size or (self.has_read_size and not is_another_size))
        return Evidence(
            units=number,
            may_count=is_whole,
            looks_like_count=is_likely,
            is_unsure_if_equal=is_likely,
            is_unsure_if_different=not is_size and (number == 1 or bool(escaped)),
        )


class Verdicts:
    """All ranks keep these alike. A number that has differed by rank is a count from then on. Any other keeps its
    verdict for as long as it stays the same, so that a small last batch cannot make a constant look like a count.
    """

    def __init__(self) -> None:
        self._counts: set[Hashable] = set()
        self._earlier: dict[Hashable, tuple[float, bool]] = {}

    def decide(self, key: Hashable, ranks: float, number: float | None, total: Evidence) -> tuple[bool, Reason | None]:
        """Whether it is a count, and any doubt. `number` is the ranks' own, or None if theirs differ."""
        earlier, was_count = self._earlier.get(key, (None, True))
        if number is None:
            if total.may_count < ranks:
                return False, None
            self._counts.add(key)
            if not was_count:
                return True, Reason.TAKEN_FOR_CONSTANT
            return True, Reason.TAKEN_FOR_COUNT if total.is_unsure_if_different else None
        if key in self._counts:
            return True, None
        is_count = total.looks_like_count == ranks
        if earlier is not None and isclose(earlier, number):
            return was_count, Reason.TAKEN_FOR_COUNT if was_count and not is_count else None
        self._earlier[key] = number, is_count
        return is_count, Reason.TAKEN_FOR_COUNT if is_count and total.is_unsure_if_equal else None


def _is_sum(tag: Node | Opaque) -> bool:
    return isinstance(tag, Node) and tag.holds_sum
