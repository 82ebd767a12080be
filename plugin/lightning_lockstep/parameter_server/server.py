"""The server process: it serves one Trainer call after another, for as long as its connection to rank 0 lasts."""

import os
import queue
import select
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from lightning_lockstep.job import causes, listeners, processes
from lightning_lockstep.job.heartbeat import Heartbeat, Message
from lightning_lockstep.parameter_server import host, wire

_CONNECT_S = 30


def serve(invitation: listeners.Invitation, rank_zero_host: str | None) -> None:
    """Returns when rank 0 has hung up between calls. If it does so during one, the process exits with 1.

    `rank_zero_host` is None if rank 0 listens within this machine.
    """
    _ServerLoop(Heartbeat(listeners.call(invitation, rank_zero_host, _CONNECT_S))).run()


class _ServerLoop:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._commands: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._release: Callable[[], None] | None = None
        self._in_call = False

    def run(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
            signal.signal(signal.SIGINT, self._on_ctrl_c)
        threading.Thread(target=self._listen, name="lockstep-server-control", daemon=True).start()
        self._heartbeat.send(pid=os.getpid(), host=socket.gethostname())
        while (command := self._commands.get()) is not None:
            rpc_group = wire.RpcGroup(*command["begin"])
            with host.hosting(rpc_group.trainers) as self._release:
                wire.join(rpc_group, rpc_group.trainers)
                self._commands.get()  # RPC's threads answer the requests until rank 0 sends "end".
                wire.leave(together=True)
            self._heartbeat.send(left=True)
        self._heartbeat.close()

    def _on_sigterm(self, *_: object) -> None:
        """During a call, only tell rank 0. The trainers need the server for their last checkpoint."""
        if not self._in_call:
            processes.exit_now(causes.TERMINATED_EXIT_CODE)
        self._heartbeat.send(terminated=True)

    def _on_ctrl_c(self, *_: object) -> None:
        """During a call, ignore it. A launcher passes it to every rank, and rank 0 will want its weights back."""
        if not self._in_call:
            raise KeyboardInterrupt

    def _release_and_confirm(self, release: Callable[[], None]) -> None:
        release()
        self._heartbeat.send(released=True)

    def _listen(self) -> None:
        while not self._heartbeat.ended:
            with suppress(ValueError):
                select.select([self._heartbeat], [], [])
            for command in self._heartbeat.receive():
                if "release" in command:
                    if self._release is not None:
                        # From a thread of its own, because a forward may hold the host for long.
                        threading.Thread(target=self._release_and_confirm, args=(self._release,), daemon=True).start()
                elif "quit" in command:
                    processes.exit_now(1)  # the trainers say why
                else:
                    self._in_call = "begin" in command
                    self._commands.put(command)
        if self._in_call:
            processes.exit_now(1, "The parameter server stops, because the trainers' rank 0 is gone.")
        self._commands.put(None)
