"""Merging a value that holds means with divisors of their own, as a loss with cross-entropies in it does.

One process computes `rest + factor * total / divisor + ...`. So the ranks add up each total and each divisor, and the
rest is a mean over samples like any other value. A rank with fewer terms has no labels for the last ones.
"""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.device_numbers import Term
from lightning_lockstep.comm.records import Field, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses.entropy import choose
from lightning_lockstep.losses.loss_graph import Terms
from lightning_lockstep.losses.weighting import nonzero

_FACTOR_TOLERANCE = 1e-9  # of the factors' variance, relative to their square


class Summary(NamedTuple):
    """What is known of the value as a whole. The last two are multiplied by the rank's weight."""

    by_sample: Any = 0.0  # the number of ranks on which there is a term for each sample
    means: Any = 0.0  # the value less its rest
    without_rest: Any = 0.0  # a mean over nothing has made the value NaN, and so hidden its rest


class Rates(NamedTuple):
    """For each term, its divisor in the global batch for a unit of weight. None of them is 0.

    Unless they `are_valid`, the ranks keep their own divisors. On an accelerator that verdict may be a tensor.
    """

    by_term: Sequence[Scalar] = ()
    are_valid: Any = True


class Mean(NamedTuple):
    """One term. `total` has the factor in it, and the last two are multiplied by `weight`."""

    total: Any
    divisor: Any
    weight: Any
    factor: Any
    factor_squared: Any


class _Name(NamedTuple):
    """The name of a record's field that holds an owner's `Summary`, at place 0, or one of its means."""

    owner: Hashable
    place: int


class Means(NamedTuple):
    """One rank's numbers, or the sum of all ranks'."""

    summary: Summary
    terms: list[Mean]

    def fields(self, owner: Hashable) -> dict[Field, Any]:
        fields: dict[Field, Any] = {}
        for place, numbers in enumerate((self.summary, *self.terms)):
            name, on_host = _Name(owner, place), list(numbers)
            for index, number in enumerate(numbers):
                if isinstance(number, torch.Tensor):
                    fields[Field(name, 1, index, on_device=True)], on_host[index] = Term(number), 0.0
            fields[Field(name, len(on_host))] = on_host
        return fields

    @classmethod
    def summed(cls, owner: Hashable, parts: Parts) -> "Means | None":
        """The ranks' sum, from a record that held their `fields`. None if no rank gave any."""
        rows: list[list[Any]] = []
        while found := parts.get(_Name(owner, len(rows))):
            on_host = [part.value for part in found if not part.field.on_device]
            numbers: list[Any] = [float(sum(column)) for column in zip(*on_host, strict=True)]
            for field, _, total in (part for part in found if part.field.on_device):
                assert isinstance(field.spec, int)
                numbers[field.spec] = total[0] + numbers[field.spec] if numbers[field.spec] else total[0]
            rows.append(numbers)
        return cls(Summary(*rows[0]), [Mean(*row) for row in rows[1:]]) if rows else None

    @classmethod
    def added(cls, several: Sequence["Means"]) -> "Means":
        summary = Summary(*map(sum, zip(*(each.summary for each in several), strict=True)))
        by_term = zip_longest(*(each.terms for each in several), fillvalue=Mean(0.0, 0.0, 0.0, 0.0, 0.0))
        return cls(summary, [Mean(*map(sum, zip(*term, strict=True))) for term in by_term])

    def rates(self, weight: Scalar) -> Rates:
        return Rates([nonzero(term.divisor) / weight for term in self.terms], self._are_comparable())

    def _are_comparable(self) -> Any:
        """Whether the ranks' terms are parts of the same means. A factor that differs by rank is the user's own
        weighting, which must not be applied twice.
        """
        if self.summary.by_sample:
            return False
        verdict: Any = True
        for term in self.terms:
            verdict = verdict & (term.factor_squared * term.weight <= term.factor**2 * (1 + _FACTOR_TOLERANCE))
        return verdict

    def merged(self, rest: Scalar, weight: Scalar) -> Scalar:
        """One process's value, from the sums of the ranks' weighted rests and of their weights."""
        by_samples = (rest + self.summary.means) / nonzero(weight)
        value, has_no_labels = rest / nonzero(weight - self.summary.without_rest), False
        for term in self.terms:
            value, has_no_labels = value + term.total / nonzero(term.divisor), has_no_labels | (term.divisor == 0)
        value = choose(has_no_labels & (by_samples != by_samples), by_samples, value)  # NaN, as in one process
        return choose(self._are_comparable(), value, by_samples)


def samples_held(plan: BatchPlan) -> int:
    """The samples that this rank runs, including any that are padding or borrowed. It is at least 1."""
    return (max(plan.rows, plan.count) if plan.is_padded or not plan.count else plan.count) or 1


def separate_means(value: Scalar, terms: Terms, weight: Scalar, plan: BatchPlan) -> tuple[Scalar, Means]:
    """Take this rank's `value` apart into its rest and its means.

    The first call for these `terms` must come before their backward, which frees the numbers that it reads.
    """
    samples = samples_held(plan)
    kept = plan.count / samples  # padding does not add to a rank's weight
    means = [
        Mean(
            weighted(term.total, factor * kept),
            weighted(term.divisor, kept),
            weight,
            factor * weight,
            factor**2 * weight,
        )
        for term, factor in terms.factors.items()
    ]
    rest: Scalar = 0.0
    is_hidden: Any = False
    if terms.has_rest:
        rest = value - sum(factor * term.total / nonzero(term.divisor) for term, factor in terms.factors.items())
        is_hidden = (rest != rest) & (sum(term.divisor == 0 for term in terms.factors) > 0)
        rest = choose(is_hidden, 0.0, rest)
    summary = Summary(
        by_sample=terms.has_one_for_each(samples), means=weighted(value - rest, weight), without_rest=is_hidden * weight
    )
    return rest, Means(summary, means)


def one_mean(total: Scalar, divisor: Scalar, weighted_value: Scalar, weight: Scalar) -> Means:
    """The means of a value that is `total / divisor` and nothing else."""
    return Means(Summary(means=weighted_value), [Mean(total, divisor, weight, factor=weight, factor_squared=weight)])


def weighted(value: Scalar, weight: Scalar) -> Scalar:
    """With a weight of 0 a value does not count, even if it is NaN."""
    return value if not isinstance(weight, torch.Tensor) and weight == 1 else choose(weight != 0, value * weight, 0.0)
