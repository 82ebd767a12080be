"""Rank 0's connection to the server, by which it opens and ends Trainer calls and learns of the server's death."""

import os
import select
import signal
import socket
import threading
import time

from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.job import causes, processes
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.heartbeat import Heartbeat
from lightning_lockstep.job.world import World
from lightning_lockstep.parameter_server.wire import RpcGroup

_POLL_S = 0.05
_LEAVE_S = 8
_RELEASE_S = 4.0
# A scheduler's SIGTERM reaches every process within this time. Only one that came to the server alone is passed on.
_SIGTERM_DELAY_S = 1.0


class ControlConnection:
    """`child` is the server's process, if this one started it."""

    def __init__(self, listener: socket.socket, world: World, child: processes.Child | None) -> None:
        """Wait for the server to call."""
        self.child = child
        deadline = time.monotonic() + world.timeout_s
        while not select.select([listener], [], [], _POLL_S)[0]:
            world.check()
            if child is not None and child.poll() is not None:
                raise RankFailedError(f"The parameter server exited with code {child.poll()} as it started.")
            if time.monotonic() > deadline:
                raise RankFailedError(f"The parameter server has not called rank 0 within {world.timeout_s:g} s.")
        self._heartbeat = Heartbeat(listener.accept()[0])
        self._who = ""
        self._in_rpc = False
        self._release_by: float | None = None
        self._released = threading.Event()
        self._stop = threading.Event()
        self._watcher: threading.Thread | None = None

    @property
    def own_address(self) -> str:
        """The address at which the server reaches rank 0."""
        return self._heartbeat.connection.getsockname()[0].removeprefix("::ffff:")

    @property
    def ended(self) -> bool:
        return self._heartbeat.ended

    def begin(self, rpc_group: RpcGroup, world: World) -> None:
        if select.select([self._heartbeat], [], [], 0)[0]:
            self._read()
        if self.ended:
            raise RankFailedError(self._describe_exit())
        self._heartbeat.send(begin=rpc_group)
        self._in_rpc = True
        self._stop.clear()
        self._watcher = threading.Thread(target=self._watch, args=(world,), name="lockstep-server-control", daemon=True)
        self._watcher.start()

    def release(self) -> None:
        """After a failure, have the server answer without waiting for updates that will not come, or end it."""
        if self._release_by is None:
            self._release_by = time.monotonic() + _RELEASE_S
            self._heartbeat.send(release=True)

    def answers(self) -> bool:
        """After a failure, tell whether the server still takes requests."""
        self.release()
        while not self.ended and not self._release_is_overdue():
            if self._released.wait(_POLL_S):
                return not self.ended
        return False

    def end(self, *, sound: bool) -> None:
        """End the Trainer call. If `sound`, the server leaves RPC with the trainers, and otherwise it exits."""
        self._stop.set()
        if self._watcher is not None:
            self._watcher.join()
        self._heartbeat.send(**{"end" if sound else "quit": True})

    def wait_until_left(self) -> None:
        deadline = time.monotonic() + _LEAVE_S
        while self._in_rpc and not self.ended and time.monotonic() < deadline:
            if select.select([self._heartbeat], [], [], _POLL_S)[0]:
                self._read()

    def close(self) -> None:
        self._heartbeat.close()
        self._heartbeat.ended = True

    def _read(self) -> bool:
        """Returns whether the server has had a SIGTERM."""
        messages = self._heartbeat.receive()
        for message in messages:
            if "left" in message:
                self._in_rpc = False
            elif "released" in message:
                self._released.set()
            elif "pid" in message:
                self._who = f" (pid {message['pid']} on {message['host']})"
        return any("terminated" in message for message in messages)

    def _watch(self, world: World) -> None:
        pass_on_at = None
        while not self._stop.is_set() and not self.ended:
            if select.select([self._heartbeat], [], [], _POLL_S)[0] and self._read():
                pass_on_at = time.monotonic() + _SIGTERM_DELAY_S
            if world.failed:
                self.release()
            if self._release_is_overdue():  # only its end can wake a trainer that waits in RPC's native code
                self._heartbeat.send(quit=True)
                processes.end_children([self.child] if self.child else [], 0)
                return
            if pass_on_at is not None and time.monotonic() > pass_on_at:
                pass_on_at = None
                if not world.preempted and not world.failed:
                    os.kill(os.getpid(), signal.SIGTERM)
        if self.ended:
            world.report(Cause("died", None, self._describe_exit()))

    def _release_is_overdue(self) -> bool:
        return self._release_by is not None and not self._released.is_set() and time.monotonic() > self._release_by

    def _describe_exit(self) -> str:
        if self.child is not None and processes.wait_for([self.child], 0.5):
            summary = causes.from_exit(0, self.child.poll() or 0).summary.split(" Every rank")[0]
        else:
            summary = causes.from_disconnect(0, "", self._heartbeat.error).summary.replace(" ()", "")
        return summary.replace("Rank 0", f"The parameter server{self._who}", 1)
