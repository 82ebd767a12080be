"""The loss and the gradients of a batch that a rank runs in parts, since it does not fit in memory.

It is all local. No bucket leaves until the rank has its whole gradient, so the other ranks only wait.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.engine.divisors import Reading
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.gradients.entropy import choose
from lightning_lockstep.gradients.loss_graph import NO_TERMS
from lightning_lockstep.gradients.weighting import nonzero, read_weight
from lightning_lockstep.metrics.pieces import Piece, piece_of, pooled

Gradients = dict[torch.Tensor, torch.Tensor]


@contextmanager
def collected(engine: Engine) -> Iterator[Gradients]:
    """The gradients of a backward in here go into the result, if it ends well, and never into `.grad` or a bucket."""
    replica = engine.replica
    before = {p: p.grad for p in (*replica.reducer.arrivals.parameters, *replica.module.parameters())}
    gradients: Gradients = {}
    try:
        with replica.reducer.discarding():
            for parameter in before:
                parameter.grad = None
            yield gradients
            gradients.update((parameter, parameter.grad) for parameter in before if parameter.grad is not None)
    finally:
        for parameter, gradient in before.items():
            parameter.grad = gradient


def hand_over(engine: Engine, gradients: Gradients) -> None:
    """Give the reducer these gradients as if backward produced them now, the last layer's first."""
    while gradients:
        engine.replica.reducer.accumulate(*gradients.popitem())


class SplitLoss:
    """A part's backward must run before the next part's forward, and so before the rank's share is known.

    For a loss that is one mean, a factor at the end mends that. Any other needs the parts to be run a second time,
    with `weighted_part`.
    """

    def __init__(self, engine: Engine, differentiate: Callable[[torch.Tensor], object], parts: int) -> None:
        self._engine, self._differentiate, self._parts = engine, differentiate, parts
        self._divisors = engine.divisors
        self._pieces: list[Piece] = []
        self._entropies: set[int] = set()  # how many cross-entropies each part's loss had
        self._norm: Scalar = 1.0  # about the sum of the parts' divisors, so that 16-bit gradients stay in range
        self.is_one_mean = not engine.replica.cannot_rescale
        self.samples = 0
        self.gradients: Gradients = {}

    def add(self, loss: torch.Tensor, weight: Any, samples: int) -> None:
        """Call this within `collected`, for each part that has a loss. It runs the backward if it can."""
        reader, on_device = self._divisors.reader, self._divisors.stay_on_device
        terms = reader.read(loss) if weight is None else NO_TERMS
        units = samples if weight is None else read_weight(weight, on_device)
        self._pieces.append(piece_of(loss, terms, units, samples, on_device))
        self.samples += samples
        self._entropies.add(len(terms.factors))
        has_more = bool(terms.factors and (terms.has_rest or terms.products))
        self.is_one_mean &= self._entropies in ({0}, {1}) and not has_more
        divisor = next((term.divisor for term in terms.factors), units)
        if len(self._pieces) == 1:
            self._norm = nonzero(divisor) * self._parts
        if self.is_one_mean and terms.factors:
            reader.divide(terms, dict.fromkeys(terms.factors, self._norm))
            self._differentiate(loss)
        elif self.is_one_mean and (isinstance(units, torch.Tensor) or units > 0):
            self._differentiate(loss * (units / self._norm))
        reader.forget()

    def finish(self) -> Piece:
        """The loss of the whole batch."""
        self._whole = pooled(self._pieces)
        return self._whole

    def stand_for_batch(self) -> None:
        """After `engine.weigh`, which got a loss without a graph: give the attempt the parts' samples and divisors."""
        attempt = self._engine.attempt
        if attempt.weight:
            attempt.weight, attempt.reading = self.samples, self._reading()

    def scaled(self, share: Scalar, rates: Sequence[Scalar]) -> Gradients:
        """The gradients of `share` times the loss. Only a loss that `is_one_mean` has them."""
        divisor = self._whole.weight
        if self._whole.means is not None:
            divisor = divisor * _rates_or_own(rates, self._reading(), self.samples)[0]
        for gradient in self.gradients.values():
            gradient.mul_(share * self._norm / nonzero(divisor))
        return self.gradients

    def _reading(self) -> Reading | None:
        whole = self._whole
        return None if whole.means is None else Reading(NO_TERMS, self.samples, whole.rest, whole.means)


def weighted_part(
    engine: Engine, loss: torch.Tensor, weight: Any, samples: int, share: Scalar, rates: Sequence[Scalar]
) -> torch.Tensor | None:
    """What to differentiate for one part, once the rank's `share` and the cross-entropies' `rates` are known."""
    attempt, divisors = engine.attempt, engine.divisors
    units = samples if weight is None else read_weight(weight, divisors.stay_on_device)
    if weight is None:
        terms = divisors.reader.read(loss)
        divisors.apply(terms, samples, _rates_or_own(rates, attempt.reading, attempt.weight))
        divisors.reader.forget()
    return loss * (share * units / nonzero(attempt.weight)) if isinstance(units, torch.Tensor) or units > 0 else None


def _rates_or_own(rates: Sequence[Scalar], reading: Reading | None, samples: Scalar) -> list[Scalar]:
    """Where a rank is to keep its own divisor, that is its whole batch's and not a part's."""
    own = [] if reading is None else reading.means.rates(samples)
    return [choose(rate > 0, rate, its_own) for rate, its_own in zip_longest(rates, own, fillvalue=0.0)]
