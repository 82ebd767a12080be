import logging

import pytest

from lightning_lockstep.errors import PartedWaysError
from lightning_lockstep.job.deadlock_detector import LOST, PARTED, DeadlockDetector, Status


def waits(channel, name=None, members=None, waited_s=1.0, **more):
    return Status(f"train.py:{len(channel)}", name or channel, waited_s, {channel: members}, **more)


def diagnosis(*statuses, seconds=10, timeout_s=1800):
    """What the detector says when ranks give these answers, or functions of the time, for so long. None is silence."""
    detector = DeadlockDetector(len(statuses), timeout_s)
    for now in range(seconds):
        for rank, status in enumerate(statuses):
            if (answer := status(now) if callable(status) else status) is not None:
                detector.record(rank, answer, now)
        if cause := detector.diagnose(now):
            return cause
    return None


def test_different_collectives_are_reported_with_each_ranks_place():
    cause = diagnosis(waits("agreement", "save_checkpoint"), waits("0:barrier"), waits("0:barrier"))
    assert isinstance(cause.error(), PartedWaysError)
    assert "rank 0: waiting in save_checkpoint, at train.py:9" in cause.summary
    assert "ranks 1, 2: waiting in 0:barrier" in cause.summary


@pytest.mark.parametrize("other", [Status(finished=True), Status(calls_begun=1, calls_ended=1)])
def test_a_rank_that_has_finished_cannot_be_waited_for(other):
    assert "rank 1: finished" in diagnosis(waits("agreement", calls_begun=1), other).summary


@pytest.mark.parametrize(
    "statuses",
    [
        pytest.param([waits("a"), Status()], id="one works"),
        pytest.param([waits("a"), waits("b"), Status()], id="one works and two differ"),
        pytest.param([waits("a"), waits("a")], id="one slow collective"),
        pytest.param([waits("a", members=[0, 1]), waits("a", members=[0, 1]), waits("b")], id="a slow subgroup"),
        pytest.param([waits("0:send"), waits("0:recv")], id="a slow send"),
        pytest.param([waits("a"), lambda now: waits("b", progress=str(now))], id="bytes still flow"),
        pytest.param([waits("a"), lambda now: None if now else waits("b")], id="one was stopped while it waited"),
        pytest.param(
            [waits("a", calls_begun=2, calls_ended=1), Status(calls_begun=1, calls_ended=1)], id="late for next call"
        ),
        pytest.param([waits(LOST), Status()], id="a lost peer that has not finished"),
    ],
)
def test_slow_is_not_dead(statuses):
    assert diagnosis(*statuses) is None


def test_two_receivers_are_a_deadlock():
    assert diagnosis(waits("0:recv"), waits("0:recv")).kind == "parted"


def test_certain_knowledge_needs_no_waiting():
    assert diagnosis(waits(PARTED, "fit"), waits(PARTED, "test"), seconds=1).kind == "parted"
    assert diagnosis(waits(LOST), Status(finished=True), seconds=1).kind == "parted"


def test_the_late_rank_is_named_once_after_a_minute_and_again_at_the_timeout(caplog):
    statuses = [lambda now: waits("agreement", "backward", waited_s=now), Status(where="data.py:7 in load")]
    with caplog.at_level(logging.WARNING):
        assert diagnosis(*statuses, seconds=60) is None
        assert not caplog.messages
        cause = diagnosis(*statuses, seconds=400, timeout_s=300)
    (notice,) = caplog.messages
    assert "waiting for rank 1 after 61 s" in notice and "data.py:7" in notice
    assert (cause.kind, cause.rank) == ("timeout", 1)
    assert "after 300 s in backward" in cause.summary and "data.py:7" in cause.summary
