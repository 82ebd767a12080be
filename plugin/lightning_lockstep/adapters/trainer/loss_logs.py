"""Values that `training_step` logs and that are no means over samples: cross-entropies, and a loss with a weight.

Such a value rides in the step's record even if it is logged for the epoch only. Each rank then puts the merged value
in the place of its own in the epoch's total, which so adds up what one process would have logged.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.log_entries import Key
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.records import Fields
from lightning_lockstep.comm.world import World
from lightning_lockstep.gradients.entropy import UnreadableError, choose, scalar
from lightning_lockstep.metrics.means import Means, one_mean, separate_means
from lightning_lockstep.metrics.pieces import Piece
from lightning_lockstep.metrics.values import value_field


@dataclass
class LoggedMean:
    """`given` is what the user passed to `self.log`, and `weight` this rank's in the step's value."""

    key: Key
    given: Any
    value: torch.Tensor
    weight: Any
    total_before: Any  # the epoch's
    size: Any  # what Lightning multiplied the value by, to add it to that total
    rest: Scalar = 0.0
    means: Means | None = None

    def fields(self, name: Hashable, world: World) -> Fields:
        """The fields for a record. With `means`, the usual field for the value holds only its rest."""
        value = self.value
        if self.means is not None:
            value = self.rest if isinstance(self.rest, torch.Tensor) else torch.full_like(value, self.rest)
        on_device = world.defers_collectives and value.device == world.device
        field, numbers = value_field(name, (self.key, None), "mean", value, self.weight, on_device)
        return {field: numbers, **(self.means.fields(name) if self.means is not None else {})}


class LossLogs:
    """`unsent` has the means that the step has logged since the last record."""

    def __init__(self, context: Context) -> None:
        self._context, self._engine, self._divisors = context, context.engine, context.engine.divisors
        self.unsent: dict[str, LoggedMean] = {}
        self._sent: dict[str, LoggedMean] = {}
        self._riding: set[str] = set()  # the names for which any rank has had `means`
        self._given: Any = None
        self._told: Piece | None = None

    def patch(self) -> None:
        if self._context.agreement.size > 1 and self._context.trainer.state.fn == "fit":
            self._context.patches.wrap(self._context.module, "log", self._log)

    def note(self, name: str, key: Key, value: torch.Tensor, weight: Any, total_before: Any, size: Any) -> None:
        """Within `self.log`, for a mean that the step has logged."""
        self.unsent[name] = mean = LoggedMean(key, self._given, value, weight, total_before, size)
        if self._told is not None:
            mean.rest, mean.means = self._told.rest, self._told.means
        elif isinstance(self._given, torch.Tensor) and self._given.grad_fn is not None:
            self._read_means(mean, self._given)

    @contextmanager
    def told(self, piece: Piece | None) -> Iterator[None]:
        """What is logged in here was put together from a batch's parts, and has no graph to read."""
        self._told = piece
        try:
            yield
        finally:
            self._told = None

    def forget_given(self) -> None:
        for mean in self.unsent.values():
            mean.given = None

    def recognise(self, loss: torch.Tensor) -> None:
        """After the step, find the logged values that are its loss, and give them its divisors or its weight."""
        attempt, on_device = self._engine.attempt, self._divisors.stay_on_device
        if attempt.reading is None and not (attempt.is_by_weight and loss.numel() == 1):
            return
        for mean in self.unsent.values():
            if mean.means is not None or not is_same(mean.given, loss):
                continue
            if attempt.is_by_weight:
                mean.means = one_mean(scalar(loss, on_device), attempt.weight, scalar(mean.weight, on_device))
            else:
                self._read_means(mean, loss)

    def send(self) -> dict[str, LoggedMean]:
        """Take the unsent means, and return those that must ride in the step's record."""
        self.forget_given()
        self._sent, self.unsent = self.unsent, {}
        return {name: mean for name, mean in self._sent.items() if mean.means is not None or name in self._riding}

    def replace_in_epoch(self, name: str, result: Any, merged: Scalar) -> None:
        self._riding.add(name)
        if (mean := self._sent.pop(name, None)) is not None and result.meta.on_epoch:
            size = scalar(mean.size, self._divisors.stay_on_device)
            like = partial(torch.as_tensor, dtype=result.value.dtype, device=result.value.device)
            result.value = like(like(mean.total_before) + choose(size != 0, merged * size, 0.0))

    @torch.compiler.disable
    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Keep the user's value with its graph, since Lightning detaches it before `note` gets to see it."""
        self._given = value
        try:
            log(name, value, *args, **kwargs)
        finally:
            self._given = None

    def _read_means(self, mean: LoggedMean, value: torch.Tensor) -> None:
        if (terms := self._divisors.reader.read(value)).factors:
            own, weight = (scalar(each, self._divisors.stay_on_device) for each in (value, mean.weight))
            try:
                mean.rest, mean.means = separate_means(own, terms, weight, self._engine.batch.plan)
            except UnreadableError:  # a backward that Lockstep did not see has freed the graph
                return


def is_same(given: Any, loss: torch.Tensor) -> bool:
    """Whether `given` is the loss. A copy, as from `.detach()` or `.item()`, can be told only on the CPU."""
    if given is loss or not loss.is_cpu:
        return given is loss
    if not (isinstance(given, float) or (isinstance(given, torch.Tensor) and given.is_cpu)):
        return False
    first, second = scalar(given, False), scalar(loss, False)
    return bool(first == second or (first != first and second != second))
