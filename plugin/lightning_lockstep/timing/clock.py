"""One rank's stopwatch, which charges every moment of a training step to one part of it."""

import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from lightning_lockstep.devices import Marker, has_queue, works_for

_SAMPLED_STEPS = 256


class Part(StrEnum):
    """The keys of `step_times`."""

    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    EXCHANGE = "exchange"
    WAITING = "waiting"
    UPDATE = "update"
    OTHER = "other"


class Collective(NamedTuple):
    """A point at which the ranks meet. One rank alone cannot tell how much of its time there was spent waiting."""

    name: str


Activity = Part | Collective


class Tally(NamedTuple):
    """One rank's total `seconds` in each activity, over so many `steps`.

    `sample` has a random choice of those steps, the same on all ranks, with the seconds spent in each collective.
    """

    steps: int
    seconds: dict[Activity, float]
    sample: list[dict[str, float]]


class StepClock:
    """It runs from `start` to `finish`, and only the thread that started it can switch it.

    On an accelerator it records events, and reads them once the device has passed them, so the host never waits. The
    times are then the device's: loading costs nothing for as long as the device has earlier work to do.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device if has_queue(device) else None
        self._thread: int | None = None
        self._marks: list[tuple[Activity, Any]] = []  # Each activity of this step, with the moment at which it began.
        self._unread: deque[list[tuple[Activity, Any]]] = deque()  # steps whose times have not been added up yet
        self._first_step: dict[Activity, float] | None = None
        self._steps = 0
        self._seconds = defaultdict[Activity, float](float)
        self._sample: list[dict[str, float]] = []
        self._chance = random.Random(0)  # All ranks must sample the same steps.

    def start(self, part: Part) -> None:
        """Begin a step. One that was not finished does not count."""
        self._thread = threading.get_ident()
        self._marks = [(part, self._now())]

    def switch(self, activity: Activity) -> Activity:
        """Charge the time from now on to `activity`. Returns the one before it, to switch back to."""
        if not works_for(self._thread):
            return activity
        before = self._marks[-1][0]
        if activity != before:
            self._marks.append((activity, self._now()))
        return before

    def meet(self, name: str) -> Activity:
        """Like `switch`, for a collective. One that is a part of another counts under the outer one's name."""
        if self._marks and isinstance(present := self._marks[-1][0], Collective):
            return present
        return self.switch(Collective(name))

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        before = self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

    def finish(self) -> None:
        """Count the step that is running, if any."""
        if self._thread == threading.get_ident():
            self._unread.append([*self._marks, (Part.OTHER, self._now())])
            self.stop()
        while self._unread and (self._device is None or self._unread[0][-1][1].is_reached()):
            self._count(self._unread.popleft())

    def stop(self) -> None:
        """Drop the step that is running, without counting it."""
        self._thread = None
        self._marks = []

    def tally(self) -> Tally:
        """The steps so far, once the device has finished them. The first is a warm-up, and counts only if alone."""
        while self._unread:
            self._unread[0][-1][1].wait()
            self._count(self._unread.popleft())
        if self._steps == 0 and self._first_step is not None:
            return Tally(1, self._first_step, [_in_collectives(self._first_step)])
        return Tally(self._steps, dict(self._seconds), list(self._sample))

    def _now(self) -> Any:
        return time.perf_counter() if self._device is None else Marker(self._device, is_timed=True)

    def _count(self, marks: list[tuple[Activity, Any]]) -> None:
        step = defaultdict[Activity, float](float)
        for (activity, began), (_, ended) in pairwise(marks):
            step[activity] += ended - began if self._device is None else ended.seconds_since(began)
        if self._first_step is None:
            self._first_step = dict(step)
            return
        self._steps += 1
        for activity, seconds in step.items():
            self._seconds[activity] += seconds
        # This is reservoir sampling, which keeps each step so far with the same chance.
        if self._steps <= _SAMPLED_STEPS:
            self._sample.append(_in_collectives(step))
        elif (place := self._chance.randrange(self._steps)) < _SAMPLED_STEPS:
            self._sample[place] = _in_collectives(step)


def _in_collectives(step: dict[Activity, float]) -> dict[str, float]:
    return {str(activity.name): seconds for activity, seconds in step.items() if isinstance(activity, Collective)}
