"""Running one step on ranks that have unequal numbers of samples, or none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from lightning_lockstep.adapters.trainer.collectives import Collectives, Habits, ShapesDiffer
from lightning_lockstep.adapters.trainer.combined import Step
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.data import rows

T = TypeVar("T")


class RaggedSteps:
    """`was_padded` and `sat_out` are of this rank's latest step. collectives.py describes the watch over it."""

    def __init__(self, context: Context, collectives: Collectives, logs: Logs, metrics: Metrics) -> None:
        self._context, self._collectives, self._logs, self.metrics = context, collectives, logs, metrics
        self.was_padded = self.sat_out = False

    def run(self, kind: str, step: Step, batch: Any, work: Callable[[Any], T], must_run: bool = False) -> T | None:
        """All ranks call this. It returns `work(batch)`, or None on a rank that has no samples and could sit out.

        With `must_run` such a rank always runs `work` on its borrowed batch. What that does to metrics is undone.
        """
        collectives = self._collectives
        self.was_padded = self.sat_out = False
        if not step.is_ragged:
            with collectives.attempt(kind, watched=False, padded=False):
                return work(batch)
        if 0 in step.counts:
            self.metrics.forget_computed()
        pad = collectives.habits.get(kind, Habits()).needs_padding
        if not step.count and not (must_run or pad or collectives.sit_out()):
            self.sat_out = True
            return None
        with self._standing_in(not step.count):
            if not pad:
                undo = self._undoer() if 0 in step.counts or collectives.may_communicate(kind) else None
                try:
                    with collectives.attempt(kind, watched=undo is not None, padded=False):
                        result = work(rows.shallow_copy(batch) if undo else batch)
                except ShapesDiffer:
                    assert undo is not None
                    undo()
                else:
                    self._mention_stand_ins(kind, step)
                    return result
            self.was_padded = True
            self._logs.pad_batch()
            self._context.notices.once(
                "padding",
                f"{kind} makes collectives that need equal shapes on all ranks, so a ragged batch is padded with "
                "repeated samples, as under ddp. Such a step is not exactly one process's. drop_last=True avoids it.",
            )
            with collectives.attempt(kind, watched=True, padded=True):
                return work(_padded(batch, step))

    def communicates(self, kind: str) -> bool:
        return self._collectives.habits.get(kind, Habits()).communicates

    def _mention_stand_ins(self, kind: str, step: Step) -> None:
        if 0 in step.counts and self._collectives.habits[kind].calls_torch:
            self._context.notices.once(
                "padding",
                f"{kind} makes collectives, so a rank that has run out of samples is padded with another rank's batch. "
                "Its loss and logged values do not count, but what it passes to a collective does.",
            )

    @contextmanager
    def _standing_in(self, active: bool) -> Iterator[None]:
        restore = self.metrics.undoer() if active else None
        self._collectives.standing_in = active
        try:
            yield
        finally:
            self._collectives.standing_in = False
            if restore is not None:
                restore()

    def _undoer(self) -> Callable[[], None]:
        undo_logs, undo_metrics = self._logs.undoer(), self.metrics.undoer()
        buffers = [(buffer, buffer.clone()) for buffer in self._context.module.buffers() if buffer.numel() < 1 << 20]

        @torch.no_grad()
        def undo() -> None:
            undo_logs()
            undo_metrics()
            for buffer, before in buffers:
                if buffer.shape == before.shape and not torch.equal(buffer, before):
                    buffer.copy_(before)

        return undo


def _padded(batch: Any, step: Step) -> Any:
    for held, wanted in {item.rows: max(item.counts) for item in step.items if item is not None}.items():
        batch = rows.padded(batch, held, wanted)
    return batch


def emptied(value: Any, step: Step) -> Any:
    """Something made from a borrowed batch, with none of its samples: what the hooks of a rank without any see."""
    for held in {item.rows for item in step.items if item is not None}:
        value = rows.take_rows(value, held, [])
    return value
