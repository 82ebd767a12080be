"""The thread that listens to the heartbeats. Rank 0's also collects the ranks' statuses and picks the first cause.

A healthy step sends nothing. After a failure, a rank gets half a second to finish a weight update, and then raises the
first cause wherever it is. The process groups that Lockstep made are aborted, but the user's connections stay open, so
that a logger can still report the failure. A wait in a gloo group of the user's ends when its other ranks exit.
"""

import queue
import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

from lightning_lockstep.job import causes, deadlines
from lightning_lockstep.job.activity import Activity
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.deadlock_detector import LOST, PARTED, DeadlockDetector, Status
from lightning_lockstep.job.heartbeat import Heartbeat, Message
from lightning_lockstep.job.listeners import keep_from_forks
from lightning_lockstep.job.processes import Child

_TICK_S = 0.25
_FAST_TICK_S = 0.05
_REPORT_WAIT_AFTER_S = 0.4
_RANK_ZERO_SILENCE_S = 3


class Watchdog:
    """Only its own thread touches the sockets, so the public methods are safe anywhere, signal handlers included."""

    def __init__(
        self,
        rank: int,
        size: int,
        process_names: Mapping[int, str],
        heartbeats: Mapping[int, Heartbeat],
        early_messages: Sequence[Message],
        *,
        timeout_s: float,
        activity: Activity,
        traffic: Callable[[], int],
        device_failure: Callable[[], Cause | None],
        children: Mapping[int, Child],
    ) -> None:
        self.cause: Cause | None = None
        self.failed_at = 0.0
        self.confirmed = False  # whether rank 0 has answered with the first cause, or is gone
        self.barriers_passed = 0
        self.lookouts: list[Callable[[], None]] = []  # called at each tick
        self._rank, self._size = rank, size
        self._process_names = process_names
        self._heartbeats = dict(heartbeats)
        self._timeout_s = timeout_s
        self._activity = activity
        self._traffic = traffic
        self._device_failure = device_failure
        self._children = children

        self._detector = DeadlockDetector(size, timeout_s)
        self._asked: set[int] = set()
        self._arrivals = Counter[int]()
        self._lost: tuple[Cause, float] | None = None
        self._reported = ""
        self._announced = False
        self._stopping = False

        self._tasks = queue.SimpleQueue[Callable[[], object]]()
        self._wakeup_reader, self._wakeup_writer = (keep_from_forks(end) for end in socket.socketpair())
        self._wakeup_writer.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        for peer, heartbeat in self._heartbeats.items():
            self._selector.register(heartbeat, selectors.EVENT_READ, peer)
        for message in early_messages:
            self._handle(0, message)
        self._thread = threading.Thread(target=self._run, name="lockstep-watchdog", daemon=True)

    @property
    def alone(self) -> bool:
        """Whether every heartbeat has ended with a goodbye."""
        return not self._heartbeats and not self._lost

    def start(self, after_failure: Callable[[Cause], None]) -> None:
        """`after_failure` is called in the thread, many times a second, once there is a cause."""
        self._after_failure = after_failure
        self._thread.start()

    def fail(self, cause: Cause) -> None:
        """Record `cause` unless there is one already, and tell the other ranks."""
        if self.cause is None:
            self.failed_at, self.cause = time.monotonic(), cause
            self._schedule(self._announce_failure)

    def arrive(self, barrier: int) -> None:
        """`barriers_passed` reaches `barrier` once every rank has arrived."""
        self._schedule(lambda: self._send_to_rank_zero(arrived=barrier))

    def report(self) -> None:
        self._schedule(lambda: self._send_to_rank_zero(status=asdict(self._status())))

    def stop(self) -> None:
        self._schedule(lambda: setattr(self, "_stopping", True))
        self._thread.join()

    def _schedule(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        with suppress(OSError):
            self._wakeup_writer.send(b"!")

    def _run(self) -> None:
        next_tick = time.monotonic() + _TICK_S
        while not self._stopping:
            try:
                self._listen(max(0, next_tick - time.monotonic()))
                if time.monotonic() >= next_tick:
                    fast = self._tick()
                    next_tick = time.monotonic() + (_FAST_TICK_S if fast else _TICK_S)
            except Exception as error:  # A job without a watchdog could hang, so it is ended.
                self.fail(causes.from_exception(self._rank, error))
                next_tick = time.monotonic() + _TICK_S
        self._announce_failure()
        for heartbeat in self._heartbeats.values():
            if self.cause is None:
                heartbeat.send(goodbye=asdict(self._activity.status()))
            heartbeat.close()
        for resource in (self._selector, self._wakeup_reader, self._wakeup_writer):
            resource.close()

    def _listen(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(timeout_s):
            if key.fileobj is self._wakeup_reader:
                self._wakeup_reader.recv(4096)
                continue
            peer, heartbeat = key.data, self._heartbeats[key.data]
            for message in heartbeat.receive():
                self._handle(peer, message)
            if heartbeat.ended:
                self._on_disconnect(peer, heartbeat)
                self._drop(peer)
        while not self._tasks.empty():
            self._tasks.get()()

    def _handle(self, peer: int, message: Message) -> None:
        ((subject, body),) = message.items()
        if subject == "failed":
            self.fail(Cause(**body))
            if self._rank:  # rank 0 heard of every failure, so it knows which came first
                self.cause, self._announced, self.confirmed = Cause(**body), True, True
        elif subject == "ask":
            self.report()
        elif subject == "status":
            self._asked.discard(peer)
            self._detector.record(peer, Status.from_json(body), time.monotonic())
        elif subject == "goodbye":
            self._detector.record(peer, Status.from_json(body), time.monotonic())
            self._drop(peer)
        elif subject == "arrived":
            self._arrivals[body] += 1
            if self._arrivals[body] == self._size:
                self._send(passed=body)
                self.barriers_passed = body
        elif subject == "passed":
            self.barriers_passed = body

    def _tick(self) -> bool:
        """Look at the children and at this rank's waits. Returns whether the next tick should come early."""
        for look in self.lookouts:
            look()
        now = time.monotonic()
        for rank, child in self._children.items():
            # An exit with 0 or with SIGTERM's code is a failure only without a goodbye, which the heartbeat shows.
            if (code := child.poll()) and code != causes.TERMINATED_EXIT_CODE:
                self._listen(0)  # a cause that it has sent comes first
                self.fail(causes.from_exit(rank, code))
        if self._lost and now > self._lost[1]:
            self._fail_for(self._lost[0])
        if self.cause:
            self._after_failure(self.cause)
            return True
        if self._lost:
            return True
        if cause := self._device_failure():
            self.fail(cause)
            return True
        status = self._status()
        certain = PARTED in status.channels or LOST in status.channels
        if self._rank == 0:
            self._detect_deadlock(status, now)
        elif status.waited_s > self._timeout_s + _RANK_ZERO_SILENCE_S:
            summary = f"Timed out after {self._timeout_s:g} s in {status.wait}: rank 0 is not answering."
            self.fail(Cause("timeout", 0, summary))
        elif (status.waited_s > _REPORT_WAIT_AFTER_S or status.is_still) and status.progress != self._reported:
            self._reported = status.progress
            self.report()
        return certain

    def _detect_deadlock(self, own: Status, now: float) -> None:
        if own.waited_s < _REPORT_WAIT_AFTER_S and not {PARTED, LOST} & set(own.channels):
            own.wait = None  # a healthy run sends no messages at all
        self._detector.record(0, own, now)
        if self._detector.anyone_waits:
            for peer in self._heartbeats.keys() - self._asked:
                self._heartbeats[peer].send(ask=True)
                self._asked.add(peer)
        if cause := self._detector.diagnose(now):
            self.fail(cause)

    def _status(self) -> Status:
        status = self._activity.status()
        if status.waited_s > _REPORT_WAIT_AFTER_S:
            status.progress += f" {self._traffic()}"
        return status

    def _on_disconnect(self, peer: int, heartbeat: Heartbeat) -> None:
        cause = causes.from_disconnect(peer, self._process_names[peer], heartbeat.error)
        if self._rank:
            self.confirmed = True
            self.fail(cause)
        else:
            self._lost = self._lost or (cause, time.monotonic() + deadlines.EXIT_CODE_S)

    def _fail_for(self, disconnect: Cause) -> None:
        rank = disconnect.rank or 0
        code = self._children[rank].poll() if rank in self._children else None
        self.fail(disconnect if code is None else causes.from_exit(rank, code))

    def _drop(self, peer: int) -> None:
        if heartbeat := self._heartbeats.get(peer):
            self._selector.unregister(heartbeat)
            heartbeat.close()
            del self._heartbeats[peer]

    def _announce_failure(self) -> None:
        if self.cause and not self._announced:
            self._announced = True
            self._send(failed=asdict(self.cause))

    def _send(self, **message: object) -> None:
        for heartbeat in self._heartbeats.values():
            heartbeat.send(**message)

    def _send_to_rank_zero(self, **message: object) -> None:
        if self._rank:
            self._send(**message)
        else:
            self._handle(0, message)
