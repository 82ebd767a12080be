"""Reading a step's loss on this rank, and giving its cross-entropies the divisors that they have in one process.

A cross-entropy is a mean over labels, but a rank's share of the loss goes by its samples. A term's *rate* is its
divisor in the global batch, divided by that batch's samples. Each rank divides the term by its own samples times the
rate, in the place of its own divisor.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.records import Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.health.notices import Notices
from lightning_lockstep.losses.entropy import choose
from lightning_lockstep.losses.loss_graph import NO_TERMS, LossReader, Terms
from lightning_lockstep.losses.means import Rates, samples_held
from lightning_lockstep.losses.values import GlobalMean, LocalMean, as_number, by_kind, global_mean, local_mean
from lightning_lockstep.losses.weighting import nonzero, read_weight

_NAME = "the loss"


@dataclass
class LocalLoss:
    """What a step has returned on this rank. The defaults stand for a step that returned None."""

    mean: LocalMean | None = None  # None if it does not count, as a stand-in's does not
    terms: Terms = NO_TERMS
    samples: int = 1  # that this rank has run, including any that are padding or borrowed
    was_returned: bool = False
    is_by_weight: bool = False
    is_differentiable: bool = False  # A mean over nothing is NaN, so backward then runs on a zero in its place.
    has_extras: bool = False  # The step returned more than its loss.

    @property
    def weight(self) -> Scalar:
        return 0.0 if self.mean is None else self.mean.weight

    def fields(self) -> Fields:
        return {} if self.mean is None else self.mean.fields(_NAME)

    def release_graph(self) -> None:
        """Keep the loss's numbers, but nothing that holds its autograd graph in memory."""
        self.terms = NO_TERMS


class StepLosses:
    """`reads_graphs` is false where every loss is whole already, which is on a single rank that never splits."""

    def __init__(self, agreement: Agreement, notices: Notices, may_split: bool) -> None:
        self.stay_on_device = agreement.world.defers_collectives
        self.reads_graphs = agreement.size > 1 or may_split
        self.reader = LossReader(self.stay_on_device)
        self._size = agreement.size
        self._notices = notices

    def read(self, loss: torch.Tensor | None, weight: Any, plan: BatchPlan, may_be_global: bool) -> LocalLoss:
        """The loss is a mean over `weight` units. Without those, its cross-entropies are means over their labels, and
        the rest of it is one over the samples. `may_be_global` says that it may be over the samples of all ranks.
        """
        if loss is None:
            return LocalLoss()
        local = LocalLoss(samples=samples_held(plan), was_returned=True, is_by_weight=weight is not None)
        units: Scalar = plan.count
        if weight is not None:
            units = read_weight(weight, self.stay_on_device)
            if not isinstance(units, torch.Tensor) and units == 0:
                return local
        elif self.reads_graphs:
            local.terms = self.reader.read(loss)
            if local.terms.sums and local.terms.is_sum_over(local.samples) and not may_be_global:
                self._mention_sum()
        local.is_differentiable = True
        if plan.count:
            value = as_number(loss if loss.numel() == 1 else loss.detach().mean(), self.stay_on_device)
            local.mean = local_mean(value, local.terms, units, plan)
        return local

    def join(self, parts: Parts, total_weight: float | None) -> GlobalMean | None:
        """All ranks call this with the record that held their losses' `fields`. None if no rank had a loss.

        `total_weight` is given if the hosts know it, so that whatever follows from it needs no work on the device.
        """
        if _NAME not in parts:
            return None
        loss = global_mean(_NAME, by_kind(parts[_NAME]), parts)
        if total_weight is not None:
            loss = GlobalMean(loss.value, total_weight, total_weight or 1.0, loss.units, loss.means)
        if loss.means is None:
            return loss
        if any(term.weight != loss.weight for term in loss.means.terms):
            self._notices.once(
                "cross-entropies by rank",
                "The ranks' losses hold different numbers of cross-entropies. They are paired from left to right, and "
                "a rank counts as having no labels for those that it lacks. To be sure of one process's result, "
                "compute every term on every rank, even if all of its labels are ignored.",
            )
        if isinstance(loss.means.summary.without_rest, float) and loss.means.summary.without_rest:
            self._notices.once(
                "hidden rest",
                "A rank had no labels for a cross-entropy, so its loss was NaN. The gradients are one process's, but "
                "the loss that is logged has its other terms from the other ranks only. Add `.nan_to_num()` to the "
                "cross-entropy to make that exact too.",
            )
        return loss

    def divide(self, terms: Terms, samples: int, rates: Rates) -> list[RemovableHandle]:
        """Until the handles are removed, backward uses these rates. A term without one keeps its own divisor."""
        divisors = {}
        for place, term in enumerate(terms.factors):
            if place >= len(rates.by_term):
                divisors[term] = nonzero(term.divisor)
            elif rates.are_valid is True:
                divisors[term] = samples * rates.by_term[place]
            else:
                divisors[term] = choose(rates.are_valid, samples * rates.by_term[place], nonzero(term.divisor))
        return self.reader.divide(terms, divisors) if divisors else []

    def divide_part(self, part: LocalLoss, whole: LocalMean, rates: Rates) -> None:
        """As `divide`, for one part of a batch. Where a rank keeps its own divisor, that is its `whole` batch's."""
        own = Rates() if whole.means is None else whole.means.rates(whole.weight)
        if whole.divisor is not None:
            own = Rates([nonzero(whole.divisor) / whole.weight])
        by_term = list(own.by_term)
        for place, rate in enumerate(rates.by_term[: len(by_term)]):
            by_term[place] = choose(rates.are_valid, rate, by_term[place])
        self.divide(part.terms, part.samples, Rates(by_term))

    def _mention_sum(self) -> None:
        if self._size > 1:
            self._notices.once(
                "summed loss",
                f"The loss is a sum over this rank's samples, and the ranks' losses are averaged, as under ddp. So the "
                f"gradient is about 1/{self._size} of one process's. Return a mean, or for one process's sum return "
                "`lightning_lockstep.gather(losses).sum()`, where `losses` has a row for each sample.",
            )
