"""The clock, the pooling of ranks and the advice, on made-up times."""

import logging
import threading

import pytest
import torch

from lightning_lockstep.timing import clock as clock_module
from lightning_lockstep.timing.advice import Balance, advise, report
from lightning_lockstep.timing.clock import Collective, Part, StepClock
from lightning_lockstep.timing.step_times import pool

TOTALS, BUCKETS = Collective("totals"), Collective("buckets")


@pytest.fixture
def timed(monkeypatch):
    """Takes each rank's steps, as dicts of seconds, and pools what the ranks' clocks make of them."""
    now = [0.0]
    monkeypatch.setattr(clock_module.StepClock, "_now", lambda self: now[0])

    def tally(steps):
        clock = StepClock(torch.device("cpu"))
        for step in [{Part.DATA: 1000}, *steps]:
            clock.start(Part.OTHER)
            for activity, seconds in step.items():
                clock.switch(activity)
                now[0] += seconds
            clock.finish()
            now[0] += 50
        return clock.tally()

    return lambda *ranks: pool(list(map(tally, ranks)))


def nonzero(times):
    return [{part: pytest.approx(seconds) for part, seconds in own.items() if seconds} for own in times.by_rank]


@pytest.mark.parametrize("steps", [3, 700])
def test_what_the_slowest_rank_pays_at_each_collective_is_the_exchange(timed, steps):
    slow_forward = {Part.FORWARD: 7, TOTALS: 1, Part.BACKWARD: 2, BUCKETS: 5}
    slow_backward = {Part.FORWARD: 3, TOTALS: 5, Part.BACKWARD: 5, BUCKETS: 2}
    assert nonzero(timed([slow_forward] * steps, [slow_backward] * steps)) == [
        {"forward": 7, "backward": 2, "exchange": 3, "waiting": 3},
        {"forward": 3, "backward": 5, "exchange": 3, "waiting": 4},
    ]


def test_the_first_step_counts_only_if_it_is_the_only_one(timed):
    assert nonzero(timed([])) == [{"data": 1000}]
    assert pool([StepClock(torch.device("cpu")).tally()]).as_list() == []


def test_another_thread_cannot_switch_the_clock():
    clock = StepClock(torch.device("cpu"))
    clock.start(Part.FORWARD)
    (thread := threading.Thread(target=clock.meet, args=["a loader's own exchange"])).start()
    thread.join()
    assert clock.switch(Part.OTHER) is Part.FORWARD


FAST, SLOW, STARVED = {Part.FORWARD: 4, TOTALS: 6}, {Part.FORWARD: 10}, {Part.DATA: 6, Part.FORWARD: 4}
CHATTY, FINE = {Part.FORWARD: 4, BUCKETS: 6}, {Part.FORWARD: 10, Part.DATA: 0.1}


@pytest.mark.parametrize(
    ("ranks", "advice", "is_said_unasked"),
    [
        ([[FAST] * 4, [STARVED] * 4], "Loading data takes 60% of a step on rank 1, so give", True),
        ([[STARVED] * 4] * 2, "Loading data takes 60% of a step, so give", True),
        ([[FAST] * 4, [SLOW] * 4], "Rank 1 is the slowest in 100% of the steps", True),
        ([[FAST, SLOW] * 2, [SLOW, FAST] * 2], "pass balance_by", False),
        ([[FAST, FAST, SLOW], [FAST, SLOW, FAST], [SLOW, FAST, FAST]], "pass balance_by", True),
        ([[CHATTY] * 4] * 2, "accumulate gradients", False),
        ([[FINE] * 4] * 2, "under a tenth", False),
    ],
)
def test_the_advice_goes_by_the_largest_loss(timed, monkeypatch, capsys, ranks, advice, is_said_unasked):
    times, said = timed(*ranks), []
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.lockstep"), "warning", lambda *args: said.append(args))
    assert advice in advise(times)
    report(times, prints_table=False)
    report(times, prints_table=True)
    _, header, *rows, sentence = capsys.readouterr().out.splitlines()
    assert header.split() == ["rank", "data", "forward", "backward", "exchange", "waiting", "update", "other", "total"]
    assert (len(rows), sentence, len(said)) == (len(ranks), advise(times), is_said_unasked)


@pytest.mark.parametrize(
    ("ranks", "balance", "cure"),
    [
        ([[FAST] * 4, [SLOW] * 4], Balance.APPLIED, "check that the lengths and batch_cost"),
        ([[FAST] * 4, [SLOW] * 4], Balance.HELD_BACK, "look at its device"),
        ([[FAST, SLOW] * 2, [SLOW, FAST] * 2], Balance.APPLIED, "check that the lengths and batch_cost"),
        ([[FAST, SLOW] * 2, [SLOW, FAST] * 2], Balance.HELD_BACK, "remove what keeps balance_by from balancing"),
    ],
)
def test_the_lengths_are_in_doubt_only_if_the_batches_were_balanced(timed, ranks, balance, cure):
    assert f", so {cure}" in advise(timed(*ranks), balance)
