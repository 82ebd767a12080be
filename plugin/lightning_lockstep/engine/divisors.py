"""Giving each cross-entropy in a loss the divisor that it has in one process.

A loss of one cross-entropy needs no further exchange in automatic optimization, since one factor on the sum mends it.
No factor can mend terms with different divisors, so those are added up before backward.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.records import Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.gradients.entropy import choose, scalar
from lightning_lockstep.gradients.loss_graph import LossReader, Terms
from lightning_lockstep.gradients.weighting import nonzero, power_of_two_near
from lightning_lockstep.health.notices import Notices
from lightning_lockstep.metrics.means import Means, samples_held, separate_means

_OWNER = "the loss"


class Reading(NamedTuple):
    """What a rank has read off a loss that holds cross-entropies. `rest` is the loss without them."""

    terms: Terms
    samples: int
    rest: Scalar
    means: Means

    @property
    def fields(self) -> Fields:
        """The numbers that go into the step's record. A stand-in has none."""
        return self.means.fields(_OWNER) if self.means.terms[0].weight else {}


class Divisors:
    """A cross-entropy is a mean over labels, but a rank's share of the loss goes by its samples.

    A term's *rate* is its divisor in the global batch, divided by that batch's samples. Each rank divides the term by
    its own samples times the rate, in the place of its own divisor.

    For a loss that is one cross-entropy the ranks guess the rate, and correct the sum. Any other loss needs the rates
    before backward, so the first record that shows such a loss sets `are_needed_first` on all ranks.
    """

    def __init__(self, agreement: Agreement, notices: Notices, may_split: bool) -> None:
        self._agreement, self._notices, self._may_split = agreement, notices, may_split
        self.stay_on_device = agreement.world.defers_collectives
        self.reader = LossReader(self.stay_on_device)
        self.are_needed_first = self.are_in_use = False
        self.guess: Scalar = 1.0

    def read(self, loss: torch.Tensor, plan: BatchPlan, may_be_global: bool) -> Reading | None:
        """`may_be_global` says that the loss may be over the samples of all ranks."""
        if self._agreement.size == 1 and not self._may_split:
            return None
        terms, samples = self.reader.read(loss), samples_held(plan)
        if terms.is_sum_over(samples) and not may_be_global and self._agreement.size > 1:
            self._notices.once(
                "summed loss",
                f"The loss is a sum over this rank's samples, and the ranks' losses are averaged, as under ddp. So the "
                f"gradient is about 1/{self._agreement.size} of one process's. Return a mean, or for one process's sum "
                "return `lightning_lockstep.gather(losses).sum()`, where `losses` has a row for each sample.",
            )
        if not terms.factors:
            return None
        rest, means = separate_means(scalar(loss, self.stay_on_device), terms, float(plan.count), plan)
        return Reading(terms, samples, rest, means)

    def learn(self, parts: Parts, samples: float, came_first: bool, can_correct: bool = True) -> Means | None:
        """All ranks call this with each record that may hold a `Reading`'s fields, and the samples of its losses."""
        if (means := Means.summed(_OWNER, parts)) is None:
            return None
        self.are_in_use = True
        if counts_differ := any(term.weight != samples for term in means.terms):
            self._notices.once(
                "cross-entropies by rank",
                "The ranks' losses hold different numbers of cross-entropies. They are paired from left to right, and "
                "a rank counts as having no labels for those that it lacks. To be sure of one process's result, "
                "compute every term on every rank, even if all of its labels are ignored.",
            )
        if isinstance(means.whole.without_rest, float) and means.whole.without_rest:
            self._notices.once(
                "hidden rest",
                "A rank had no labels for a cross-entropy, so its loss was NaN. The gradients are one process's, but "
                "the loss that is logged has its other terms from the other ranks only. Add `.nan_to_num()` to the "
                "cross-entropy to make that exact too.",
            )
        if can_correct and means.is_one_mean(samples):
            self.guess = power_of_two_near(nonzero(means.rates(samples)[0]))
            return means
        is_irregular = counts_differ or means.whole.irregular > 0
        was_guessed = means.whole.alone > 0 and (isinstance(self.guess, torch.Tensor) or self.guess != 1)
        if not came_first and (is_irregular or was_guessed):
            self._notices.once(
                "late divisors",
                "A cross-entropy's divisor came to matter in the middle of the fit, as when a term is added to the "
                "loss or a label is first ignored. The ranks learned of it after that backward, so that one step "
                "may differ from one process's. From now on they add up their divisors before backward.",
            )
        # In shared memory an exchange is so cheap that the ranks always make it, and never learn a divisor late.
        self.are_needed_first |= is_irregular or was_guessed or self._agreement.in_shared_memory
        return means

    def apply(self, terms: Terms, samples: int, rates: Sequence[Scalar]) -> list[RemovableHandle]:
        """Call this before backward. A term with no rate, or with one of 0, keeps its own divisor."""
        divisors = {term: nonzero(term.divisor) for term in terms.factors}
        for term, rate in zip(divisors, rates, strict=False):
            divisors[term] = choose(rate > 0, samples * rate, divisors[term])
        return self.reader.divide(terms, divisors)

    @contextmanager
    def applied(self, reading: Reading | None, rates: Sequence[Scalar]) -> Iterator[None]:
        """As `apply`, but undone after the backward in here, since the graph may be differentiated again."""
        handles = [] if reading is None else self.apply(reading.terms, reading.samples, rates)
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
