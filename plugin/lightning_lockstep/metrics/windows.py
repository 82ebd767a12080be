"""The window of a torchmetrics `Running`, which is a ring with one slot for each of its latest updates.

A rank's ring falls behind whenever the rank misses an update, as in a batch in which it has no samples. So the ranks'
slots cannot be matched by their places. Each update gets a stamp instead, and slots are matched by the stamps' ages.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics.wrappers import Running

AGES = "ages of the slots"  # the key under which the slots' ages travel with a Running's states

Age = tuple[float, int]  # The later of two updates has the lesser age.


class Stamp(NamedTuple):
    """When a slot was filled. `time` advances with every batch, and `repeat` counts earlier updates at that time."""

    time: float
    repeat: int


class Position(NamedTuple):
    """What a Running knows besides its states: how many updates it has had, and their stamps by slot."""

    updates: int
    stamps: dict[int, Stamp]


class _Clock:
    def __init__(self) -> None:
        self.time = 0
        self.stamps: dict[int, Stamp] = {}


_clocks: Any = WeakIdKeyDictionary()


def next_slot(metric: Running) -> int:
    return metric._num_vals_seen % metric.window


def stamp_next_update(metric: Running) -> None:
    clock = _clock_of(metric)
    slot = next_slot(metric)
    last = clock.stamps.get((slot - 1) % metric.window) if metric._num_vals_seen else None
    repeat = last.repeat + 1 if last is not None and last.time == clock.time else 0
    clock.stamps = {**clock.stamps, slot: Stamp(clock.time, repeat)}


def advance_time() -> None:
    """All ranks call this at the same points, of which there is at least one between any two batches."""
    for clock in _clocks.values():
        clock.time += 1


def forget_stamps() -> None:
    _clocks.clear()


def position_of(metric: Running) -> Position:
    return Position(metric._num_vals_seen, _clock_of(metric).stamps)


def move_to(metric: Running, position: Position) -> None:
    metric._num_vals_seen = position.updates
    _clock_of(metric).stamps = position.stamps


def ages(metric: Running, position: Position) -> list[Age]:
    """The age of each slot. One that is empty, or was filled before the ranks met, is older than any with a stamp."""
    now = _clock_of(metric).time
    found = list[Age]()
    for slot in range(metric.window):
        stamp = position.stamps.get(slot) if slot < position.updates else None
        later_updates = (position.updates - 1 - slot) % metric.window
        found.append((inf, later_updates) if stamp is None else (now - stamp.time, -stamp.repeat))
    return found


def latest_updates(metric: Running, states: Sequence[dict[str, Any]]) -> tuple[list[list[dict[str, Any]]], Position]:
    """The ring that one process would have, and its position.

    Each slot of it is a list of the base metric's states, one from each rank that had that update.
    """
    by_age: dict[Age, list[dict[str, Any]]] = {}
    for state in states:
        # A checkpoint from an earlier release has no ages.
        for slot, age in enumerate(state.get(AGES) or ages(metric, Position(0, {}))):
            by_age.setdefault(age, []).append({name: state[f"{name}_{slot}"] for name in metric.base_metric._defaults})
    oldest_first = sorted(by_age, reverse=True)[-metric.window :]
    now = _clock_of(metric).time
    stamps = {slot: Stamp(now - elapsed, -order) for slot, (elapsed, order) in enumerate(oldest_first)}
    return [by_age[age] for age in oldest_first], Position(metric.window, stamps)


def _clock_of(metric: Running) -> _Clock:
    if metric not in _clocks:
        _clocks[metric] = _Clock()
    return _clocks[metric]
