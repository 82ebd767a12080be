"""Rank 0's reading of what all ranks are doing: slow, timed out, or parted for good. It does no I/O.

Ranks have parted ways when none works, no wait has all the ranks that it needs, and no more than keep-alives have moved
for `_STUCK_AFTER_S`. If the wait is on the user's own group or for a message, and a missing rank has a thread that
could still make the call, that is no proof, and the user only gets a notice.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_lockstep.job import device_calls
from lightning_lockstep.job.causes import Cause, name_ranks

log = logging.getLogger(__name__)

NOTICE_AFTER_S = 60.0
_STUCK_AFTER_S = 2.5
_STATUS_VALID_S = 1.5
_STILL_AFTER_S = 1.0
_DEFAULT_GROUP = "0"
_NEW_GROUP = "torch.distributed.new_group"

PARTED = "parted"  # the channel of a rank that knows that the ranks came from different calls
LOST = "lost"  # the channel of a rank whose collective broke because a peer hung up


@dataclass
class Status:
    """What one rank is doing.

    Attributes:
        wait: The name of the call that blocks its main thread.
        channels: What any of its threads waits on, each with the ranks that the wait needs, or None for all. A channel
            is a name that ranks share if they can free each other, such as a group's name and an operation.
        progress: Text that changes whenever the rank gets anywhere.
        calls_begun: The number of Trainer calls that it has entered. `calls_ended` counts those that it has left.
        is_in_hook: Whether the user's code is on the stack inside the Trainer call.
        is_open_to_threads: Whether any thread of a missing rank could make the call that it waits for.
        threads: The places of its other busy threads.
        device: By group, the collectives that it has queued on its accelerator.
        still_s: How long its main thread has been at one instruction. Only a rank with such collectives measures it.
    """

    where: str = "an unknown place"
    wait: str | None = None
    waited_s: float = 0.0
    channels: dict[str, list[int] | None] = field(default_factory=dict)
    progress: str = ""
    calls_begun: int = 0
    calls_ended: int = 0
    finished: bool = False
    is_in_hook: bool = True
    is_open_to_threads: bool = False
    threads: list[str] = field(default_factory=list)
    groups_made: int = 0
    device: dict[str, device_calls.GroupReport] = field(default_factory=dict)
    still_s: float = 0.0
    reason_to_part: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Status":
        return cls(**{**fields, "device": device_calls.from_json(fields["device"])})

    @property
    def is_still(self) -> bool:
        return self.still_s > _STILL_AFTER_S

    @property
    def awaits_cause(self) -> bool:
        """Whether the rank knows that it cannot go on, and only waits for rank 0 to say why."""
        return PARTED in self.channels or LOST in self.channels


class DeadlockDetector:
    def __init__(self, size: int, timeout_s: float) -> None:
        self._size = size
        self._timeout_s = timeout_s
        self._statuses = {rank: Status() for rank in range(size)}
        self._heard_at = dict.fromkeys(range(size), float("-inf"))
        self._stuck: tuple[list[str], float] | None = None  # the waiting ranks' progress, and since when it has stood
        self._noticed: set[tuple[object, ...]] = set()

    @property
    def anyone_waits(self) -> bool:
        return any(status.wait or status.is_still for status in self._statuses.values())

    def record(self, rank: int, status: Status, now: float) -> None:
        self._statuses[rank] = status
        self._heard_at[rank] = now

    def diagnose(self, now: float) -> Cause | None:
        """The cause for which the job must stop, if there is proof of one."""
        # A rank that does not answer is stopped or holds the GIL. What it said earlier may no longer be true.
        ranks = {r: s for r, s in self._statuses.items() if s.finished or now - self._heard_at[r] < _STATUS_VALID_S}
        if not any(status.wait or status.is_still for status in ranks.values()):
            self._stuck = None
            return None
        groups_made = min(status.groups_made for status in ranks.values())
        unanswered = device_calls.unanswered({rank: status.device for rank, status in ranks.items()})
        ranks = {
            rank: _compared_with_others(status, groups_made, unanswered.get(rank)) for rank, status in ranks.items()
        }
        waiting = {rank: status for rank, status in ranks.items() if status.wait}
        if _device_mismatch(ranks):
            return self._parted(ranks, {rank for rank, status in ranks.items() if status.finished})
        if not waiting:
            self._stuck = None
            return None
        done = _done(ranks, list(waiting.values()))
        working = set(range(self._size)) - done - set(waiting)
        longest = max(waiting.values(), key=lambda status: status.waited_s)

        # These ranks know that they cannot go on. The others get a moment to arrive, so that their places are shown.
        certain = [s for s in waiting.values() if PARTED in s.channels or (LOST in s.channels and done)]
        if certain and (not working or max(status.waited_s for status in certain) > _STATUS_VALID_S):
            return self._parted(ranks, done)
        if working or _can_go_on(waiting, self._size):
            self._stuck = None
        else:
            progress = [f"{rank} {status.progress}" for rank, status in waiting.items()]
            if self._stuck is None or self._stuck[0] != progress:
                self._stuck = (progress, now)
            elif now - self._stuck[1] > _STUCK_AFTER_S:
                if not (threads := _threads_that_may_answer(ranks)):
                    return self._parted(ranks, done)
                self._warn_of_likely_deadlock(ranks, done, threads)

        if longest.waited_s > self._timeout_s:
            summary = (
                f"Timed out after {self._timeout_s:g} s in {longest.wait}, waiting for "
                f"{name_ranks(working or waiting)}.\n{self._table(ranks, done)}\n"
                "If that work is meant to take so long, pass a longer `timeout` to the strategy."
            )
            return Cause("timeout", min(working) if len(working) == 1 else None, summary)
        if longest.waited_s > NOTICE_AFTER_S and working:
            self._warn_of_long_wait(ranks, waiting, working, longest)
        return None

    def _warn_of_likely_deadlock(self, ranks: dict[int, Status], done: set[int], threads: list[str]) -> None:
        table = self._table(ranks, done)
        if (table,) not in self._noticed:
            self._noticed.add((table,))
            log.warning(
                "The ranks wait in different calls, and only another thread can free them.\n%s\n%s\n"
                "The run goes on until its timeout of %g s.",
                table,
                "\n".join(threads),
                self._timeout_s,
            )

    def _warn_of_long_wait(
        self, ranks: dict[int, Status], waiting: dict[int, Status], working: set[int], longest: Status
    ) -> None:
        if (key := (longest.wait, longest.where, *sorted(working))) in self._noticed:
            return
        self._noticed.add(key)
        log.warning(
            "Still waiting for %s after %.0f s (%s in %s). The run goes on until its timeout of %g s.\n%s",
            name_ranks(working),
            longest.waited_s,
            name_ranks(waiting),
            longest.wait,
            self._timeout_s,
            "\n".join(f"  rank {rank}: {_describe(ranks.get(rank), False)}" for rank in sorted(working)),
        )

    def _parted(self, ranks: dict[int, Status], done: set[int]) -> Cause:
        mismatch = _device_mismatch(ranks)
        if reasons := [status.reason_to_part for status in ranks.values() if status.reason_to_part]:
            advice = reasons[0]
        elif mismatch or any(status.is_in_hook for rank, status in ranks.items() if rank not in done and status.wait):
            advice = (
                "Every rank must make the same collective calls in the same order. Look for one under a condition "
                "such as `is_global_zero`."
            )
        else:
            advice = (
                "None of them is in a hook, so their loops differ. All ranks must make the same Trainer calls, with "
                "the same Trainer arguments, callbacks, loaders and checkpoint."
            )
        lines = ("The ranks parted ways, so none of them can go on.", self._table(ranks, done), mismatch, advice)
        summary = "\n".join(filter(None, lines))
        return Cause("parted", None, summary, error_name="PartedWaysError")

    def _table(self, ranks: dict[int, Status], done: set[int]) -> str:
        alike = defaultdict(list)
        for rank in range(self._size):
            alike[_describe(ranks.get(rank), rank in done)].append(rank)
        return "\n".join(f"  {name_ranks(members)}: {text}" for text, members in alike.items())


def _compared_with_others(status: Status, groups_made: int, unanswered_group: str | None) -> Status:
    """Correct a rank's status by what only a comparison with the other ranks can tell.

    All ranks have begun to make `groups_made` groups. On `unanswered_group` this rank has queued a blocking call that
    another has yet to make.
    """
    if status.wait == _NEW_GROUP and groups_made >= status.groups_made:
        return replace(status, wait=None, channels={})  # All ranks have come, so it is only slow to connect.
    if status.is_still and unanswered_group is not None:
        report = status.device[unanswered_group]
        channels = {**status.channels, f"{unanswered_group}:device": report.members}
        waiting = replace(status, wait=report.blocking_name, waited_s=status.still_s, channels=channels)
        return replace(waiting, is_open_to_threads=unanswered_group != _DEFAULT_GROUP)
    return status


def _describe(status: Status | None, done: bool) -> str:
    if status is None:
        return "not answering (stopped, or in native code that holds the GIL)"
    if status.finished:
        return f"finished, after {status.where}" if status.calls_ended else "finished"
    if status.wait:
        return f"waiting in {status.wait}, at {status.where}"
    return f"{'finished the Trainer call, now' if done else 'working'} at {status.where}"


def _device_mismatch(ranks: dict[int, Status]) -> str | None:
    return device_calls.describe_clash({rank: status.device for rank, status in ranks.items()})


def _threads_that_may_answer(ranks: dict[int, Status]) -> list[str]:
    """A line for each busy thread of a rank that is missing from a user's call, if a thread could make that call."""
    answerable = [status for status in ranks.values() if status.wait and status.is_open_to_threads]
    missing = {
        rank
        for channel, members in _waits(answerable)
        for rank in members or ranks
        if rank in ranks and channel not in ranks[rank].channels
    }
    return [f"  rank {rank}: a thread at {where}" for rank in sorted(missing) for where in ranks[rank].threads]


def _waits(statuses: Iterable[Status]) -> set[tuple[str, tuple[int, ...]]]:
    """Each channel that anyone waits on, once, with the ranks that it needs. An empty tuple means all ranks."""
    return {(channel, tuple(members or ())) for status in statuses for channel, members in status.channels.items()}


def _done(ranks: dict[int, Status], waiting: list[Status]) -> set[int]:
    """The ranks that have left behind every Trainer call that the others wait in."""
    are_in_calls = all(status.calls_ended < status.calls_begun for status in waiting)
    latest = max(status.calls_begun for status in waiting)
    return {rank for rank, own in ranks.items() if own.finished or (are_in_calls and own.calls_ended >= latest)}


def _can_go_on(waiting: dict[int, Status], size: int) -> bool:
    """Whether some wait has all the ranks that it needs, and so is merely slow."""
    present = defaultdict(set)
    for rank, status in waiting.items():
        for channel in status.channels:
            present[channel].add(rank)
    if any(channel.replace(":send", ":recv") in present for channel in present if ":send" in channel):
        return True
    return any(
        present[channel] >= set(members or range(size))
        for channel, members in _waits(waiting.values())
        if ":send" not in channel and ":recv" not in channel
    )
