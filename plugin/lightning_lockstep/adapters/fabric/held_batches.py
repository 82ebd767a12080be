"""Which batch a backward belongs to. The user's loop does not say, and the batch's counts are the ranks' weights.

It is the latest batch of each loader that is being read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices

_DROP_LAST = "drop_last=True avoids this."


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    loader_number: int  # the loader's place among those given to `setup_dataloaders`, from 1
    is_stream: bool
    is_past_first_batch: bool = False  # Until then it may be a peek that one rank takes alone.
    has_trained: bool = False


@dataclass(eq=False)
class HeldBatch:
    """A batch that the user's loop has been given.

    Attributes:
        looks_like_training: Gradients were on when it was fetched.
        follows_unused: The pass's previous batch had had no backward by then, so the loop may be reading ahead.
        is_used: It has had a backward.
        was_sat_out: Some rank had no samples in it, and has skipped it.
    """

    origin: Pass
    batch: Any
    plan: BatchPlan
    order_checksum: int | None
    looks_like_training: bool
    follows_unused: bool
    is_used: bool = False
    was_sat_out: bool = False


class HeldBatches:
    """The latest batch of each pass. It needs no exchange, since ranks that run one loop get the same answers."""

    def __init__(self, notices: Notices, on_pass_end: Callable[[Pass], None]) -> None:
        self._notices = notices
        self._on_pass_end = on_pass_end
        self._latest: dict[Pass, HeldBatch] = {}  # by open pass, in the order in which they were fetched
        self._from_closed_pass: HeldBatch | None = None  # such as the result of `next(iter(loader))`
        self._has_been_ragged = False

    @property
    def current(self) -> list[HeldBatch]:
        """The batches that a backward would belong to now.

        Those are the first of these that exist: the unused batches that were fetched with gradients on, the latest
        unused one, one that has outlasted its pass, and the batches of the last backward.
        """
        latest = list(self._latest.values())
        new = [held for held in latest if not held.is_used]
        closed = [] if self._from_closed_pass is None else [self._from_closed_pass]
        return [held for held in new if held.looks_like_training] or new[-1:] or closed or latest

    @property
    def is_reading(self) -> bool:
        return bool(self._latest)

    def is_open(self, origin: Pass) -> bool:
        return origin in self._latest

    def add(self, origin: Pass, batch: Any, plan: BatchPlan, order_checksum: int | None) -> HeldBatch:
        before = self._latest.pop(origin, None)
        follows_unused = before is not None and not before.is_used
        held = self._latest[origin] = HeldBatch(
            origin, batch, plan, order_checksum, torch.is_grad_enabled(), follows_unused
        )
        if held.looks_like_training:
            self._from_closed_pass = None
            self._has_been_ragged |= plan.is_ragged
        return held

    def end_pass(self, origin: Pass, is_exhausted: bool) -> None:
        """If the pass was left early, its unused batch is kept, since the loop may still train on it."""
        held = self._latest.pop(origin, None)
        if held is not None and held.looks_like_training and not (is_exhausted or held.is_used):
            self._from_closed_pass = held
        self._on_pass_end(origin)

    def take_for_backward(self) -> list[HeldBatch]:
        """One batch for each loader that has a part in the loss. There is none in a loop without a loader."""
        used = self.current
        for held in used:
            held.is_used = True
            held.origin.has_trained = True
        self._check(used)
        return used

    def _check(self, used: list[HeldBatch]) -> None:
        if any(held.was_sat_out for held in used):
            raise LockstepError(
                "A rank without samples skipped this batch, since nothing needed that rank before the next one was "
                "fetched. Train on each batch as the loader yields it, or pass "
                'LockstepStrategy(last_batch="pad").'
            )
        if self._has_been_ragged and (not used or any(held.follows_unused for held in used)):
            self._notices.once(
                "unknown batch",
                "The ranks have had different numbers of samples, and this backward may be weighted by the wrong "
                "batch's, since the loop reads ahead or keeps batches. Call fabric.backward on each batch before "
                f"fetching the next. {_DROP_LAST}",
            )
        has_stand_in = any(0 in held.plan.counts for held in used)
        if has_stand_in and not all(held.plan.is_proportional_to(used[0].plan) for held in used[1:]):
            self._notices.once(
                "proportions",
                "In a backward that combines several batches, the ranks' shares differ by batch, so its gradient is "
                f"not exactly one process's. Call fabric.backward once for each batch. {_DROP_LAST}",
            )
