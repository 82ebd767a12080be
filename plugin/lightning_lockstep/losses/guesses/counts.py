"""Guessing whether a Python number is a constant, or counts this rank's data as `len(x)` does.

It matters because a count must be added up over the ranks. A literal is always a constant. For any other number each
rank gathers `Evidence`, and `Verdicts` decides once the ranks have compared their numbers. A number may equal a size by
chance, so the names in the user's expression count as evidence too.
"""

import re
from collections.abc import Hashable
from math import exp, inf, isclose, isfinite
from typing import Any

from lightning_lockstep.losses.guesses.clues import EPSILON, Clues
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.sites import Site
from lightning_lockstep.losses.tags import Evidence, Join, Node, Number, Scale, upstream

# A factor that equals the batch size is taken for a coincidence, unless its expression has one of these names.
_SIZE = re.compile(r"\b(len|shape|numel|n|N|B|bs|bsz|num_graphs)\b|size|samples")
_LARGEST_ROOT = 1e5
_LARGEST_LOGARITHM = 25


def constant(number: float, site: Site, clues: Clues, is_factor: bool = False) -> Number:
    """The node for a number that is not combined with a sum, and so is taken for a constant.

    It gets a remark if it may still be a batch size, or the root or logarithm of one.
    """
    may_count = _is_made_of_size(number, clues)
    if is_factor and number in clues.sizes.real_fractions and mentions_size(site):
        may_count |= number > 1 or clues.has_read_size
    if is_factor and type(number) is int and number > 1:
        may_count |= any(escape.number == number for escape in clues.escapes)
    if not may_count:
        clues.constants[site] = number
    is_unsure = may_count and clues.constants.get(site) != number
    remark = Remark(Reason.TAKEN_FOR_CONSTANT, site.place) if is_unsure else None
    return Number(value=number, is_literal=False, remark=remark)


def summand(number: int, site: Site, clues: Clues) -> Number:
    """The node for a number that is added to a sum or subtracted, as in `mask.numel() - mask.sum()`."""
    is_size = clues.has_read_size and clues.is_size(number)
    evidence = Evidence(number * clues.sizes.real_fraction, may_count=is_size, looks_like_count=is_size and number > 1)
    return Number(value=number, join=Join.COUNT, place=site.place, evidence=evidence)


def divisor(number: float, site: Site, clues: Clues, of: Node | None = None, is_inverse: bool = False) -> Number:
    """The node for a number that divides a sum, or multiplies it if it `is_inverse`. `of` is that sum, if known."""
    evidence = Evidence()
    if isfinite(number):
        evidence = _of_factor(number, site, clues) if is_inverse else _of_divisor(number, site, clues)
    is_divided = of is not None and of.is_divided and not _replaces_likely_counts(evidence, of)
    evidence = Evidence(evidence.units) if is_divided else evidence
    remark = None if evidence.looks_like_count else constant(number, site, clues).remark
    if is_inverse and not is_divided and type(number) is int and number == clues.ranks > 1:
        remark = Remark(Reason.TAKEN_FOR_CONSTANT, site.place)  # It may be the number of ranks after all.
    return Number(
        value=number,
        join=Join.INVERSE if is_inverse else Join.COUNT,
        place=site.place,
        evidence=evidence._replace(units=evidence.units * clues.sizes.real_fraction),
        is_per_sample=not clues.escapes,
        remark=remark,
    )


def scale(number: Any, site: Site, clues: Clues, divides: bool) -> Scale | None:
    """The `Scale` of rows that a number multiplies or divides. None if it cannot be a count or the inverse of one."""
    may_count = float(number).is_integer() if divides else mentions_size(site)
    if not (0 < number < inf and may_count) or number in site.literals:
        return None
    return Scale(divisor(number, site, clues, is_inverse=not divides), divides)


def mentions_size(site: Site) -> bool:
    """Whether the user's expression has a name such as `len` or `batch_size`."""
    return _SIZE.search(site.names) is not None


def _replaces_likely_counts(evidence: Evidence, divided: Node) -> bool:
    """Whether a number is the count of a sum that has been `divided` by others already.

    A sum has only one count. If this number surely is it and the earlier ones were only likely to be, they are turned
    into constants here.
    """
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


def _if_read_from_tensor(number: float, clues: Clues) -> Evidence | None:
    """The evidence for a number that the step has read from a sum, or None for any other.

    Of an all-reduced total, each rank contributes an equal part.
    """
    for total in clues.totals:
        if isclose(number * clues.ranks, total, rel_tol=1e-6):  # `total.item() / world_size`
            return _surely_counts(number)
        if isclose(number, total, rel_tol=1e-6):
            return _surely_counts(number / clues.ranks)
    sums = clues.sums_read
    is_read = any(abs(number - each) < EPSILON for each in (*sums, sum(sums)) if each)  # `mask.sum().item() + 1e-8`
    return _surely_counts(number) if is_read else None


def _of_divisor(number: float, site: Site, clues: Clues) -> Evidence:
    if (evidence := _if_read_from_tensor(number, clues)) is not None:
        return evidence
    is_size = clues.is_size(number) and round(number) > 0
    if number <= 1 and (0 in clues.sums_read or (clues.is_size(0) and not is_size)):  # `max(len(boxes), 1)`
        return _surely_counts(0)
    if is_size and round(number) in clues.sizes.counts:  # `batch["tokens"]`
        return _surely_counts(number)
    is_multiple = any(factor > 1 and clues.is_size(number / factor) for factor in site.numbers) and mentions_size(site)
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
    """The evidence for a factor. The ranks add up its inverse, which suits `100 / len(x)` as well as `1 / len(x)`."""
    if (evidence := _if_read_from_tensor(1 / number, clues)) is not None:
        return evidence
    is_own_literal = number in site.numbers_around and not mentions_size(site)  # `beta = 0.5`
    if site.is_stored or is_own_literal or not clues.has_read_size:
        return Evidence()
    for numerator in (1, *site.numbers, *site.numbers_around):
        if numerator / number > EPSILON and clues.is_size(numerator / number):
            is_sure = mentions_size(site) and numerator in (1, *site.numbers)
            return _surely_counts(1 / number)._replace(is_unsure_if_equal=not is_sure)
    # `self.weight / len(x)`
    is_likely = mentions_size(site) and "/" in site.names
    return Evidence(1 / number, is_likely, is_likely, is_unsure_if_equal=is_likely)


def _is_made_of_size(number: float, clues: Clues) -> bool:
    """Whether the number is the square root or a logarithm of a size."""
    if not 0 < number < _LARGEST_ROOT or number == int(number) or not clues.has_read_size:
        return False
    made = [number**2, *((exp(number), 2**number) if number < _LARGEST_LOGARITHM else ())]
    return any(round(each) > 1 and isclose(each, round(each)) and clues.is_size(each) for each in made)


class Verdicts:
    """Decides which numbers are counts. All ranks come to the same verdicts.

    It remembers them, so that a small last batch cannot change one by a coincidence of sizes. A number that has been a
    count stays one. Any other stays a constant for as long as its value does not change.
    """

    def __init__(self) -> None:
        # By key, the number's last value, or None if it differed by rank, and whether it was taken for a count.
        self._earlier: dict[Hashable, tuple[float | None, bool]] = {}

    def decide(self, key: Hashable, ranks: float, number: float | None, total: Evidence) -> tuple[bool, Reason | None]:
        """Returns whether a number is a count, and the reason for any doubt.

        `number` is the value that all `ranks` have, or None if theirs differ. `total` is the sum of their evidence.
        """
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
