"""Rank 0's heartbeat to the server, by which it opens and ends Trainer calls and learns of the server's death."""

import os
import select
import signal
import threading
import time
from contextlib import ExitStack

from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.job import causes, deadlines, processes
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.heartbeat import Heartbeat
from lightning_lockstep.job.listeners import Listener
from lightning_lockstep.job.world import World
from lightning_lockstep.parameter_server.wire import RpcGroup

_POLL_S = 0.05


class ControlConnection:
    """During a Trainer call the world's watchdog looks after it. `child` is the server, if this process started it."""

    def __init__(self, listener: Listener, world: World, child: processes.Child | None) -> None:
        """Wait for the server to call."""
        deadline = time.monotonic() + world.timeout_s
        while (connection := listener.accept(_POLL_S)) is None:
            world.check()
            if child is not None and child.poll() is not None:
                raise RankFailedError(f"The parameter server exited with code {child.poll()} as it started.")
            if time.monotonic() > deadline:
                raise RankFailedError(f"The parameter server has not called rank 0 within {world.timeout_s:g} s.")
        self.child = child
        # The address at which the server has reached rank 0, unless it called within this machine.
        self.own_address = connection.getsockname()[0].removeprefix("::ffff:") if listener.invitation.port else None
        self._heartbeat = Heartbeat(connection)
        self._server_name = "The parameter server"
        self._world: World | None = None  # that of the Trainer call under way
        self._watching = ExitStack()
        self._lock = threading.Lock()
        self._in_rpc = False
        self._is_released = False
        self._release_by: float | None = None
        self._pass_sigterm_on_at: float | None = None

    def begin(self, rpc_group: RpcGroup, world: World) -> None:
        self._read(0)
        if self._heartbeat.ended:
            raise RankFailedError(self._describe_exit())
        self._heartbeat.send(begin=rpc_group)
        self._in_rpc = True
        self._pass_sigterm_on_at = None
        self._world = world
        self._watching.callback(world.watch(self._on_tick))

    def answers(self) -> bool:
        """After a failure, tell whether the server still takes requests."""
        with self._lock:
            while not self._is_released and not self._heartbeat.ended:
                self._release()
                self._read(_POLL_S)
            return not self._heartbeat.ended

    def end(self, *, together: bool) -> None:
        """End the Trainer call. With `together`, the server leaves RPC with the trainers, and without, it exits."""
        self._watching.close()
        with self._lock:  # The watchdog may still be in `_on_tick`.
            self._world = None
        if together:
            self._heartbeat.send(end=True)
        else:
            self._heartbeat.send(quit=True)

    def wait_until_left(self) -> None:
        deadline = time.monotonic() + deadlines.RPC_SHUTDOWN_S
        while self._in_rpc and not self._heartbeat.ended and time.monotonic() < deadline:
            self._read(_POLL_S)

    def close(self) -> None:
        self._heartbeat.close()
        self._heartbeat.ended = True

    def _on_tick(self) -> None:
        """Read the server's messages and act on them. It runs in the watchdog's thread, which must never block."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if self._world is not None and not self._heartbeat.ended:
                self._read(0)
                self._react(self._world)
        finally:
            self._lock.release()

    def _react(self, world: World) -> None:
        if self._heartbeat.ended:
            world.report(Cause("died", None, self._describe_exit()))
        elif world.failed:
            self._release()
        elif self._pass_sigterm_on_at is not None and time.monotonic() > self._pass_sigterm_on_at:
            self._pass_sigterm_on_at = None
            if not world.preempted:  # The server alone got the signal, so stop the job as if this rank had.
                os.kill(os.getpid(), signal.SIGTERM)

    def _release(self) -> None:
        """Have the server answer without waiting for updates that will not come. If it does not in time, end it."""
        if self._release_by is None:
            self._release_by = time.monotonic() + deadlines.SERVER_RELEASE_S
            self._heartbeat.send(release=True)
        elif not self._is_released and time.monotonic() > self._release_by:
            # Only the server's end can wake a trainer that waits in RPC's native code.
            self._heartbeat.send(quit=True)
            processes.end_children([self.child] if self.child else [], 0)
            self.close()

    def _read(self, timeout_s: float) -> None:
        while not self._heartbeat.ended and select.select([self._heartbeat], [], [], timeout_s)[0]:
            timeout_s = 0
            for message in self._heartbeat.receive():
                if "left" in message:
                    self._in_rpc = False
                elif "released" in message:
                    self._is_released = True
                elif "terminated" in message:
                    self._pass_sigterm_on_at = time.monotonic() + deadlines.SIGTERM_SPREAD_S
                elif "pid" in message:
                    self._server_name = f"The parameter server (pid {message['pid']} on {message['host']})"

    def _describe_exit(self) -> str:
        if self.child is not None and processes.wait_for([self.child], deadlines.EXIT_CODE_S):
            return causes.describe_exit(self._server_name, self.child.poll() or 0)
        return causes.describe_disconnect(self._server_name, self._heartbeat.error)
