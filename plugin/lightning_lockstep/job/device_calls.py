"""The collectives that a rank has queued on its accelerator, and what a comparison of the ranks' lists proves.

Such a call returns at once, so a mismatch shows only later, as a wait for the device that looks like work.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from lightning_lockstep.job.causes import name_ranks

# Calls that pair up have the same signature. The user's all have this one, since a send pairs with a receive, say.
USERS = 0
_REMEMBERED = 256
# The ranks compare digests by adding up their squares. This prime is small enough for that sum to be exact.
_MODULUS = 1_048_573


class QueuedCall(NamedTuple):
    signature: int
    name: str
    where: str = ""

    def __str__(self) -> str:
        return f"{self.name}, made at {self.where}" if self.where else self.name


class GroupReport(NamedTuple):
    """A rank's calls on one group. `made` counts them, and `recent` has the last few.

    `blocking_count` is what `made` was after the main thread's latest blocking call, which `blocking_name` describes.
    """

    members: list[int] | None  # None for all ranks
    made: int
    recent: Sequence[QueuedCall]
    blocking_count: int
    blocking_name: str


Reports = Mapping[int, Mapping[str, GroupReport]]  # by rank, then by the group's name


class _Group:
    def __init__(self, members: list[int] | None) -> None:
        self.members = members
        self.count = 0
        self.is_on_device = True
        self.recent = deque[QueuedCall](maxlen=_REMEMBERED)
        self.blocking = (0, "")  # the number and the name of the latest blocking call
        self.has_finished: Callable[[], bool] = _not_yet
        self.digest = 0


class DeviceCalls:
    """This rank's queued collectives, by group.

    `digest` is a hash of the default group's calls, up to Lockstep's latest one. It must be the same on all ranks.
    """

    def __init__(self) -> None:
        self.count = self.digest = 0
        self._groups: dict[str, _Group] = {}
        self._lock = threading.Lock()

    def note(
        self, group: str, members: Callable[[], list[int]], call: QueuedCall, blocks: bool, is_default: bool
    ) -> None:
        log = self._groups.get(group) or self._groups.setdefault(group, _Group(None if is_default else members()))
        with self._lock:
            self.count += 1
            log.recent.append(call)
            log.count = log.count + 1
            log.is_on_device = True
            log.digest = (log.digest * 31 + call.signature + 1) % _MODULUS
            if blocks:
                log.blocking = (log.count, str(call))
                log.has_finished = _not_yet
            if is_default and call.signature != USERS:
                self.digest = log.digest

    def note_queued(self, group: str, has_finished: Callable[[], bool]) -> None:
        """Call this once a blocking call has returned. `has_finished` asks the device whether it is past that call."""
        self._groups[group].has_finished = has_finished

    def note_on_host(self, group: str) -> None:
        if group in self._groups:
            self._groups[group].is_on_device = False

    def stop_counting(self) -> None:
        for group in list(self._groups):
            self.note_on_host(group)

    def is_on_device(self, group: str) -> bool:
        """Whether the group's latest call was on the device, and has been counted."""
        return group in self._groups and self._groups[group].is_on_device

    def report(self, asks_device: bool = False) -> dict[str, GroupReport]:
        """With `asks_device`, a blocking call that has finished is left out, since it cannot be what holds the host."""
        finished = {name for name, log in self._groups.copy().items() if asks_device and _ask(log.has_finished)}
        with self._lock:
            return {
                name: GroupReport(
                    log.members, log.count, list(log.recent), *((0, "") if name in finished else log.blocking)
                )
                for name, log in self._groups.copy().items()
            }


def _not_yet() -> bool:
    return False


def _ask(has_finished: Callable[[], bool]) -> bool:
    with suppress(RuntimeError):  # the call was only captured in a CUDA graph, or the device has faulted
        return has_finished()
    return True


def from_json(groups: Mapping[str, Sequence]) -> dict[str, GroupReport]:
    reports = {name: GroupReport(*fields) for name, fields in groups.items()}
    return {name: r._replace(recent=[QueuedCall(*call) for call in r.recent]) for name, r in reports.items()}


def unanswered(reports: Reports) -> dict[int, str]:
    """By rank, a group on which it has made a blocking call that another member has yet to make."""
    fewest: dict[tuple[str, tuple[int, ...]], int] = {}
    found: dict[int, str] = {}
    for rank, groups in reports.items():
        for name, report in groups.items():
            if (key := (name, tuple(report.members or ()))) not in fewest:
                theirs = [reports[member].get(name) for member in report.members or reports if member in reports]
                fewest[key] = min(other.made if other else 0 for other in theirs)
            if report.blocking_count > fewest[key]:
                found.setdefault(rank, name)
    return found


def describe_clash(reports: Reports) -> str | None:
    """The first place at which ranks have queued collectives that cannot pair up, if there is one."""
    places: dict[tuple[int, str], dict[int, QueuedCall]] = defaultdict(dict)
    for rank, groups in reports.items():
        for name, report in groups.items():
            for number, call in enumerate(report.recent, report.made - len(report.recent)):
                places[number, name][rank] = call
    clashes = [place for place, calls in places.items() if len({call.signature for call in calls.values()}) > 1]
    if not clashes:
        return None
    alike = defaultdict(list)
    for rank, call in places[min(clashes)].items():
        alike[str(call)].append(rank)
    lines = (f"  {name_ranks(ranks)}: {text}" for text, ranks in alike.items())
    return "\n".join(["On the devices, these collectives have met:", *lines])
