"""A mean over a batch, from its values on several ranks, or on the parts that one rank has run in turn."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.device_numbers import Term, Total
from lightning_lockstep.comm.records import Field, Part, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses.entropy import choose, scalar
from lightning_lockstep.losses.loss_graph import Terms
from lightning_lockstep.losses.means import Means, Rates, one_mean, samples_held, separate_means, weighted
from lightning_lockstep.losses.weighting import nonzero

# What a record's pair of a value and its weight stands for.
REST = "the value less its means"
_BY_WEIGHT = "a single mean, by the rank's weight"
_BY_DIVISOR = "a single mean, by its own divisor"


class LocalMean(NamedTuple):
    """A value on one rank or one part of a batch, which counts by its `weight` unless it holds means of its own.

    With a `divisor` it is a single mean over that many units. With `means` it is those and a `rest`.
    """

    value: Scalar
    weight: Scalar
    divisor: Scalar | None = None
    rest: Scalar = 0.0
    means: Means | None = None

    @property
    def is_plain(self) -> bool:
        return self.divisor is None and self.means is None

    def fields(self, name: Hashable, spec: Hashable = None) -> dict[Field, Any]:
        """For a record, from which `global_mean` reads the ranks' value. `spec` travels along."""
        if self.divisor is not None:
            by_weight = pair_field(name, (spec, _BY_WEIGHT), self.value, self.weight)
            return by_weight | pair_field(name, (spec, _BY_DIVISOR), self.value, self.divisor)
        if self.means is None:
            return pair_field(name, (spec, REST), self.value, self.weight)
        return pair_field(name, (spec, REST), self.rest, self.weight) | self.means.fields(name)


class GlobalMean(NamedTuple):
    """One process's value. `divisor` is the ranks' total weight, or 1 where that is 0."""

    value: Scalar
    weight: Scalar
    divisor: Scalar
    units: Scalar | None = None  # if the value is a single mean on all ranks: its divisor, but never 0
    means: Means | None = None

    def rates(self) -> Rates:
        if self.units is not None:
            return Rates([self.units / self.divisor])
        return Rates() if self.means is None else self.means.rates(self.divisor)


def as_number(value: torch.Tensor, stays_on_device: bool) -> Scalar:
    """A tensor's one element as a float, unless reading it would make the host wait."""
    return value.detach().reshape(()) if stays_on_device and not value.is_cpu else float(value.item())


def local_mean(value: Scalar, terms: Terms, weight: Scalar, plan: BatchPlan) -> LocalMean:
    """Take this rank's `value` apart by its `terms`. Call this before their backward."""
    if not terms.factors:
        return LocalMean(value, weight)
    term = next(iter(terms.factors))
    if terms.is_alone and term.value_tells_total:
        own_part = plan.count / samples_held(plan)  # Padding does not add to a rank's weight.
        return LocalMean(value, weight, divisor=term.divisor if own_part == 1 else term.divisor * own_part)
    value, weight = scalar(value, stays_on_device=True), scalar(weight, stays_on_device=True)
    rest, means = separate_means(value, terms, weight, plan)
    return LocalMean(value, weight, rest=rest, means=means)


def pair_field(
    name: Hashable, spec: Hashable, value: Scalar, weight: Scalar, per_rank: bool = False
) -> dict[Field, Any]:
    """A weighted number for a record. With a weight of 0 it does not count, even if it is NaN."""
    if isinstance(weight, torch.Tensor) and not isinstance(value, torch.Tensor):
        value = torch.full_like(weight, value, dtype=torch.float64)
    if isinstance(value, torch.Tensor):
        return {Field(name, 2, spec, per_rank, on_device=True): Term(value, weight)}
    return {Field(name, 2, spec, per_rank): (value * weight if weight else 0.0, weight)}


def total_of(pairs: Sequence[Part]) -> Total:
    """The sum of the ranks' `pair_field`s."""
    if len(pairs) == 1 and type(pairs[0].value) is Total:
        return pairs[0].value
    weighted_sum, weight = pairs[0].value[:2]
    for pair in pairs[1:]:
        weighted_sum, weight = weighted_sum + pair.value[0], weight + pair.value[1]
    divisor = nonzero(weight)
    return Total(weighted_sum, weight, divisor, weighted_sum / divisor, weight == 0)


def by_kind(found: Sequence[Part]) -> dict[Any, list[Part]]:
    """The parts of one name, by the second half of their fields' `spec`."""
    kinds: dict[Any, list[Part]] = {}
    for part in found:
        kinds.setdefault(part.field.spec[1], []).append(part)  # type: ignore[index]
    return kinds


def global_mean(name: Hashable, kinds: dict[Any, list[Part]], parts: Parts) -> GlobalMean:
    """Read the ranks' `LocalMean.fields` off a record. `kinds` holds the parts of that name, `by_kind`."""
    several = []
    if _BY_DIVISOR in kinds:
        by_weight, by_divisor = total_of(kinds[_BY_WEIGHT]), total_of(kinds[_BY_DIVISOR])
        if REST not in kinds:
            # A mean over nothing has the value that the ranks gave it, which is NaN unless the step has replaced that.
            value = choose(by_divisor.is_empty, by_weight.mean, by_divisor.mean)
            return GlobalMean(value, by_weight.weight, by_weight.divisor, units=by_divisor.divisor)
        several.append(one_mean(by_divisor.weighted_sum, by_divisor.weight, by_weight.weighted_sum, by_weight.weight))
    if (means := Means.summed(name, parts)) is not None:
        several.append(means)
    rest = total_of(kinds[REST])
    if not several:
        return GlobalMean(rest.mean, rest.weight, rest.divisor)
    weight = rest.weight + by_weight.weight if _BY_DIVISOR in kinds else rest.weight
    means = Means.added(several) if len(several) > 1 else several[0]
    return GlobalMean(means.merged(rest.weighted_sum, weight), weight, nonzero(weight), means=means)


def pooled(parts: Sequence[LocalMean]) -> LocalMean:
    """The value on a whole batch, from those on its parts, which add up as ranks do."""
    weight: Scalar = 0.0
    rest: Scalar = 0.0
    several = []
    for part in parts:
        value, its_weight = scalar(part.value, stays_on_device=True), scalar(part.weight, stays_on_device=True)
        weight = weight + its_weight
        if part.divisor is not None:
            total = weighted(value, part.divisor)
            several.append(one_mean(total, part.divisor, weighted(value, its_weight), its_weight))
        elif part.means is not None:
            several.append(part.means)
            rest = rest + weighted(part.rest, its_weight)
        else:
            rest = rest + weighted(value, its_weight)
    if not several:
        return LocalMean(rest / nonzero(weight), weight)
    means = Means.added(several)
    return LocalMean(means.merged(rest, weight), weight, rest=rest / nonzero(weight), means=means)
