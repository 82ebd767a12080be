"""Putting the ranks' clocks together, which tells waiting from exchanging."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_lockstep.timing.clock import Collective, Part, Tally


class StepTimes(NamedTuple):
    """`by_rank` has each rank's mean seconds a step in each part, over so many `steps`. It is empty without steps.

    `slowest_shares` has for each rank the fraction of the steps in which the others waited for it.
    """

    steps: int = 0
    by_rank: Sequence[dict[str, float]] = ()
    slowest_shares: Sequence[float] = ()

    def as_list(self) -> list[dict[str, float]]:
        return [dict(times) for times in self.by_rank]


def pool(tallies: Sequence[Tally]) -> StepTimes:
    """Split each rank's time in collectives into exchanging and waiting.

    The last rank to come to a collective waits for nobody. So its time there is the exchange, which all ranks pay.
    Whatever another rank spends there beyond that is waiting.
    """
    steps = min(tally.steps for tally in tallies)
    if steps == 0:
        return StepTimes()
    names = {name for tally in tallies for step in tally.sample for name in step}
    samples = zip(*(tally.sample for tally in tallies), strict=False)
    # By step, rank and collective.
    seconds = np.array([[[step.get(name, 0.0) for name in names] for step in ranks] for ranks in samples])
    exchange_s = float(seconds.min(axis=1).sum(axis=1).mean())
    # The slowest rank of a step is the one that has spent the least time in its collectives.
    slowest_counts = np.bincount(seconds.sum(axis=2).argmin(axis=1), minlength=len(tallies))

    in_collectives_s = [
        sum(total_s for activity, total_s in tally.seconds.items() if isinstance(activity, Collective)) / tally.steps
        for tally in tallies
    ]
    exchange_s = min(in_collectives_s) if len(tallies) == 1 else min(exchange_s, *in_collectives_s)
    by_rank = []
    for tally, own_s in zip(tallies, in_collectives_s, strict=True):
        times = {part.value: tally.seconds.get(part, 0.0) / tally.steps for part in Part}
        times[Part.EXCHANGE] += exchange_s
        times[Part.WAITING] += own_s - exchange_s
        by_rank.append(times)
    return StepTimes(steps, by_rank, (slowest_counts / len(seconds)).tolist())
