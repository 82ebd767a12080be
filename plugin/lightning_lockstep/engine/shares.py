"""Each rank's share of the loss, such that the averaged gradient is one process's.

The total is asked for before backward wherever a wrong guess could not be mended afterwards: once `.grad` holds other
batches, and where the user's `backward` or hooks may make a gradient that is not proportional to the loss. For a
"weight" the guess is a power of two, so that results do not depend on it.
"""

from typing import Any

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.device_numbers import Term
from lightning_lockstep.comm.records import Field, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.divisors import Divisors
from lightning_lockstep.engine.records import Attempt, StepRecord, Totals
from lightning_lockstep.gradients.weighting import Window, nonzero, power_of_two_near

_WEIGHT, _LOSS = Field("weight", 1, on_device=True), Field("loss", 1, on_device=True)


class Shares:
    """A share is a rank's weight over the total, which only an exchange can tell for sure.

    So the ranks divide by a guess that they have in common, the planned samples or the last step's weight, and correct
    the sum once its record has told the total. An attempt that `is_exact` has asked for the total first.
    """

    def __init__(self, agreement: Agreement, divisors: Divisors) -> None:
        self._agreement, self._divisors = agreement, divisors
        self.window = Window()
        self.must_be_exact = agreement.size == 1  # A single rank knows the total without an exchange.
        self._last_weight: Scalar | None = None
        self._divisor: Scalar = 1.0
        self._guesses: dict[bool, Scalar] = {}  # by whether the losses come with a weight
        self._guessed_rate: Scalar = 1.0

    def own_record(self, attempt: Attempt) -> tuple[StepRecord, dict[Field, Any]]:
        loss, weight = attempt.loss, attempt.weight
        if loss is None or not (isinstance(weight, torch.Tensor) or weight > 0):
            return StepRecord(without_result=loss is None), {}
        record = StepRecord(with_loss=1, with_weight=attempt.is_by_weight, with_extras=attempt.has_extras)
        if (reading := attempt.reading) is not None:
            assert not isinstance(weight, torch.Tensor)
            if isinstance(reading.rest, torch.Tensor):
                return record._replace(weight=weight), {**reading.fields, _LOSS: Term(reading.rest, weight)}
            return record._replace(weight=weight, loss=reading.rest * weight), {**reading.fields}
        loss = loss.detach().mean() if loss.dim() else loss.detach()
        if not self._agreement.world.defers_collectives:
            return record._replace(weight=float(weight), loss=loss.item() * float(weight)), {}
        if isinstance(weight, torch.Tensor):
            return record, {_WEIGHT: Term(weight), _LOSS: Term(loss, weight)}
        return record._replace(weight=weight), {_LOSS: Term(loss, weight)}

    def totals(self, record: StepRecord, parts: Parts, came_first: bool) -> Totals:
        """Take in the sum of all ranks' `own_record`."""
        weight = sum((part.value[0] for part in parts.get(_WEIGHT.name, ())), record.weight)
        loss = sum((part.value[0] for part in parts.get(_LOSS.name, ())), record.loss)
        self.must_be_exact |= record.cannot_rescale > 0
        if record.with_weight:
            self._last_weight = nonzero(weight)
        if record.with_loss:
            self._divisor = self.window.add(weight, record.with_loss, record.with_weight)
        means = self._divisors.learn(parts, record.weight, came_first)
        return Totals(record, weight, loss / nonzero(weight) if means is None else means.merged(loss, weight), means)

    def share(self, attempt: Attempt, plan: BatchPlan) -> Scalar:
        """The factor for this rank's loss. Shares average to about 1."""
        planned, last = sum(plan.counts) or 1, self._last_weight
        self._guesses = {False: planned, True: planned if last is None else power_of_two_near(last)}
        divisor = self._divisor if attempt.is_exact else self._guesses[attempt.is_by_weight]
        return attempt.weight * self._agreement.size / divisor

    def rates(self, attempt: Attempt) -> list[Scalar]:
        """The rate of each cross-entropy in the loss, which makes it count by its labels. `Divisors` explains it."""
        reading, totals = attempt.reading, attempt.totals
        self._guessed_rate, rates = self._divisors.guess, []
        if totals is None:
            rates = [self._guessed_rate] if reading is not None and reading.means.is_alone else []
        elif totals.means is not None:
            is_guessed = not attempt.is_exact and totals.means.is_one_mean(totals.weight)
            rates = [self._guessed_rate] if is_guessed else totals.means.rates(totals.weight)
        return rates

    def scale(self, attempt: Attempt) -> Scalar:
        """The factor for each rank's gradients as they are summed."""
        return (self.window.correction(attempt.accumulation.length) if attempt.is_exact else 1) / self._agreement.size

    def correction(self, attempt: Attempt, totals: Totals) -> Scalar:
        """The factor for the sum, which is 1 unless the guess was wrong."""
        if attempt.is_exact:
            return 1.0
        guess = self._guesses[totals.record.with_weight > 0]
        if totals.means is not None and totals.means.is_one_mean(totals.weight):
            return guess * self._guessed_rate / nonzero(totals.means.terms[0].divisor)
        return guess / nonzero(totals.weight)
