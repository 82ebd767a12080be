"""Interleaved rounds, and the statistics of what they measure."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_lockstep.experiments.benchmark.contenders import Contender, ContenderFailed


class Spread(NamedTuple):
    """A median, and the quartiles between which half of the rounds lie."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(*map(float, np.percentile(values, [50, 25, 75])))


@dataclass
class Race:
    """One comparison: by contender, the seconds a step in every round, each rank's facts, or why there are none."""

    seconds: dict[str, list[float]] = field(default_factory=dict)
    facts: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    skipped_because: str | None = None

    def ratio(self, slower: str, faster: str) -> Spread:
        """Taken round by round, so that a slow spell of the machine cancels out."""
        return Spread.of([a / b for a, b in zip(self.seconds[slower], self.seconds[faster], strict=True)])


def run_races(
    starters: Mapping[str, Callable[[], Contender]], rounds: int, turn_s: float, series: int = 1
) -> list[Race]:
    """Start every contender, and let them take turns, one at a time. Each runs `series` races in a row."""
    failed: dict[str, str] = {}
    running: dict[str, Contender] = {}

    @contextmanager
    def dropping_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except ContenderFailed as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed[name] = str(error)
            if name in running:
                running.pop(name).close(patient=False)

    races = []
    with ExitStack() as stack:
        for number in range(series):
            steps = {}
            for name in [name for name in starters if name not in failed]:
                with dropping_on_failure(name):
                    if number == 0:
                        running[name] = stack.enter_context(starters[name]())
                    steps[name] = _steps_a_turn(running[name], turn_s)
            seconds: dict[str, list[float]] = {name: [] for name in running}
            order = random.Random(number)
            for _ in range(rounds):
                for name in order.sample(list(running), len(running)):
                    with dropping_on_failure(name):
                        seconds[name].append(max(running[name].turn(steps[name])))
            facts = {}
            for name in list(running):
                with dropping_on_failure(name):
                    facts[name] = running[name].turn(0)
            races.append(Race({name: seconds[name] for name in running}, facts, dict(failed)))
    return races


def _steps_a_turn(contender: Contender, turn_s: float) -> int:
    step_s = max(contender.replies())
    if step_s < turn_s / 8:  # one short step says little
        step_s = max(contender.turn(round(turn_s / 4 / step_s)))
    return max(1, round(turn_s / step_s))
