"""Whether a Python number is a constant, or counts this rank's data as `len(x)` does. A count is added up over ranks.

A literal is a constant. Any other number has no history, so each rank gathers evidence, and the verdict follows once
the ranks have compared their numbers. Where a number equals a size by what may be chance, the names in the user's
expression decide whether there is a doubt.
"""

import re
from collections.abc import Hashable
from math import exp, inf, isclose, isfinite
from typing import Any

from lightning_lockstep.losses.guesses.clues import EPSILON, Clues
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.sites import Site
from lightning_lockstep.losses.tags import Evidence, Join, Node, Number, Scale, upstream

# A factor that only equals the batch size is a coincidence, unless its expression has such a name.
_SIZE = re.compile(r"\b(len|shape|numel|n|N|B|bs|bsz|num_graphs)\b|size|samples")
_LARGEST_ROOT = 1e5
_LARGEST_LOGARITHM = 25


def constant(number: float, site: Site, clues: Clues, is_factor: bool = False) -> Number:
    """For a number that is not next to a sum. It may still be a batch size, or the root or logarithm of one."""
    may_count = _is_made_of_size(number, clues)
    if is_factor and number in clues.sizes.own_parts and names_size(site):
        may_count |= number > 1 or clues.has_read_size
    if is_factor and type(number) is int and number > 1:
        may_count |= any(escape.number == number for escape in clues.escapes)
    if not may_count:
        clues.constants[site] = number
    is_unsure = may_count and clues.constants.get(site) != number
    remark = Remark(Reason.TAKEN_FOR_CONSTANT, site.place) if is_unsure else None
    return Number(value=number, is_literal=False, remark=remark)


def summand(number: int, site: Site, clues: Clues) -> Number:
    """For a number that is added to a sum, as in `mask.numel() - mask.sum()`."""
    is_size = clues.has_read_size and clues.is_size(number)
    evidence = Evidence(number * clues.sizes.kept, may_count=is_size, looks_like_count=is_size and number > 1)
    return Number(value=number, join=Join.COUNT, place=site.place, evidence=evidence)


def divisor(number: float, site: Site, clues: Clues, of: Node | None = None, is_inverse: bool = False) -> Number:
    """For a number that divides a sum, or multiplies it if it `is_inverse`. That sum may be known to be `of`."""
    evidence = Evidence()
    if isfinite(number):
        evidence = _of_factor(number, site, clues) if is_inverse else _of_divisor(number, site, clues)
    is_divided = of is not None and of.is_divided and not _takes_over(evidence, of)
    evidence = Evidence(evidence.units) if is_divided else evidence
    remark = None if evidence.looks_like_count else constant(number, site, clues).remark
    if is_inverse and not is_divided and type(number) is int and number == clues.ranks > 1:
        remark = Remark(Reason.TAKEN_FOR_CONSTANT, site.place)  # It may be the number of ranks after all.
    return Number(
        value=number,
        join=Join.INVERSE if is_inverse else Join.COUNT,
        place=site.place,
        evidence=evidence._replace(units=evidence.units * clues.sizes.kept),
        is_per_sample=not clues.escapes,
        remark=remark,
    )


def scale(number: Any, site: Site, clues: Clues, divides: bool) -> Scale | None:
    """For a number that scales rows, and so their sum. None if it cannot be a count or the inverse of one."""
    may_count = float(number).is_integer() if divides else names_size(site)
    if not (0 < number < inf and may_count) or number in site.literals:
        return None
    return Scale(divisor(number, site, clues, is_inverse=not divides), divides)


def names_size(site: Site) -> bool:
    return _SIZE.search(site.names) is not None


def _takes_over(evidence: Evidence, divided: Node) -> bool:
    """A sum has one count. A number that surely is it makes constants of those that were only likely to be."""
    if not evidence.looks_like_count or evidence.is_unsure_if_equal:
        return False
    earlier = [each for each in upstream(divided) if isinstance(each, Number) and each.evidence.looks_like_count]
    if not all(each.evidence.is_unsure_if_equal for each in earlier):
        return False
    for each in earlier:
        each.evidence = Evidence(each.evidence.units)
    return True


def _surely_counts(units: float) -> Evidence:
    return Evidence(units=units, may_count=1, looks_like_count=1)


def _from_reductions(number: float, clues: Clues) -> Evidence | None:
    """For a number that the step has read from a tensor. Each rank stands for its part of an all-reduced one."""
    for total in clues.totals:
        if isclose(number * clues.ranks, total, rel_tol=1e-6):  # `total.item() / world_size`
            return _surely_counts(number)
        if isclose(number, total, rel_tol=1e-6):
            return _surely_counts(number / clues.ranks)
    sums = clues.sums_read
    is_read = any(abs(number - each) < EPSILON for each in (*sums, sum(sums)) if each)  # `mask.sum().item() + 1e-8`
    return _surely_counts(number) if is_read else None


def _of_divisor(number: float, site: Site, clues: Clues) -> Evidence:
    if (evidence := _from_reductions(number, clues)) is not None:
        return evidence
    is_size = clues.is_size(number) and round(number) > 0
    if number <= 1 and (0 in clues.sums_read or (clues.is_size(0) and not is_size)):  # `max(len(boxes), 1)`
        return _surely_counts(0)
    if is_size and round(number) in clues.sizes.counts:  # `batch["tokens"]`
        return _surely_counts(number)
    is_multiple = any(factor > 1 and clues.is_size(number / factor) for factor in site.numbers) and names_size(site)
    if clues.has_read_size and (is_size or is_multiple):  # `len(x)` or `2 * len(x)`
        return _surely_counts(number)
    if clues.has_communicated:  # It has been averaged over the ranks in some way of the user's.
        return _surely_counts(number)

    is_another_size = any(number in shape for shape, _ in clues.read | clues.reduced)  # `x.shape[-1]`
    may_be_computed = clues.has_read_size and not site.is_stored  # `len(x) - 1`, but not `self.temperature`
    is_likely = is_size or (not is_another_size and (may_be_computed or clues.may_have_totals))
    is_whole = abs(number - round(number)) < EPSILON and round(number) > 0
    return Evidence(
        units=number,
        may_count=is_whole or is_likely,
        looks_like_count=is_likely,
        is_unsure_if_equal=is_likely,
        is_unsure_if_different=not is_size and (number == 1 or bool(clues.sums_read)),
    )


def _of_factor(number: float, site: Site, clues: Clues) -> Evidence:
    """The ranks add up its inverse, which makes `100 / len(x)` right as well as `1 / len(x)`."""
    if (evidence := _from_reductions(1 / number, clues)) is not None:
        return evidence
    is_own_literal = number in site.numbers_around and not names_size(site)  # `beta = 0.5`
    if site.is_stored or is_own_literal or not clues.has_read_size:
        return Evidence()
    for numerator in (1, *site.numbers, *site.numbers_around):
        if numerator / number > EPSILON and clues.is_size(numerator / number):
            is_sure = names_size(site) and numerator in (1, *site.numbers)
            return _surely_counts(1 / number)._replace(is_unsure_if_equal=not is_sure)
    # `self.weight / len(x)`
    is_likely = names_size(site) and "/" in site.names
    return Evidence(1 / number, is_likely, is_likely, is_unsure_if_equal=is_likely)


def _is_made_of_size(number: float, clues: Clues) -> bool:
    if not 0 < number < _LARGEST_ROOT or number == int(number) or not clues.has_read_size:
        return False
    made = [number**2, *((exp(number), 2**number) if number < _LARGEST_LOGARITHM else ())]
    return any(round(each) > 1 and isclose(each, round(each)) and clues.is_size(each) for each in made)


class Verdicts:
    """All ranks keep these alike, so that a small last batch cannot change a verdict by a coincidence of sizes.

    A number that has been a count stays one. Any other stays a constant for as long as it is the same.
    """

    def __init__(self) -> None:
        self._earlier: dict[Hashable, tuple[float | None, bool]] = {}

    def decide(self, key: Hashable, ranks: float, number: float | None, total: Evidence) -> tuple[bool, Reason | None]:
        """Whether it is a count, and any doubt. `number` is the ranks' own, or None if theirs differ."""
        earlier, was_count = self._earlier.get(key, (None, None))
        is_unchanged = number is not None and earlier is not None and isclose(earlier, number)
        looks_like_count = total.looks_like_count == ranks
        doubt = None
        if number is None:
            is_count = bool(was_count) or total.may_count == ranks
            if is_count and was_count is False:  # Earlier steps have been wrong.
                doubt = Reason.TAKEN_FOR_CONSTANT
            elif is_count and total.is_unsure_if_different:
                doubt = Reason.TAKEN_FOR_COUNT
        elif is_unchanged:
            is_count = bool(was_count)
            if is_count and not looks_like_count:  # The batch has changed its size, and the number has not.
                doubt = Reason.TAKEN_FOR_COUNT
        else:
            is_count = bool(was_count) or looks_like_count
            if is_count and not was_count and total.is_unsure_if_equal:
                doubt = Reason.TAKEN_FOR_COUNT
        has_differed = key in self._earlier and earlier is None
        self._earlier[key] = None if has_differed and is_count else number, is_count
        return is_count, doubt
