"""The controller's side of a race: a contender's processes, from start to end."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from lightning.pytorch.utilities import rank_zero_only

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.lifetime import close_world

Work = Callable[[Connection], None]

_REPLY_TIMEOUT_S = 600  # the first reply of a compiled model waits for the compiler
_EXIT_TIMEOUT_S = 10


class ContenderFailed(LockstepError):
    """A contender's rank died or stopped answering. The message ends with what it printed."""


class Contender:
    """Ranks that live for one comparison and belong to one contender, so that none meets another's leftovers."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-bench-")))
        self._ranks: list[Connection] = []
        self._processes: list[psutil.Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(patient=kind is None)

    def replies(self) -> list[Any]:
        """The next message of every rank."""
        answers: dict[Any, Any] = {}
        while waiting := [rank for rank in self._ranks if rank not in answers]:
            ready: list[Any] = wait(waiting, _REPLY_TIMEOUT_S)
            if not ready:
                raise self._failure(f"No answer in {_REPLY_TIMEOUT_S} s")
            try:
                answers.update({rank: rank.recv() for rank in ready})
            except (EOFError, OSError):
                raise self._failure("A rank ended") from None
        return [answers[rank] for rank in self._ranks]

    def turn(self, steps: int) -> list[Any]:
        """Run this many steps, and return each rank's seconds per step. With 0, the race ends and they give facts."""
        for rank in self._ranks:
            with suppress(OSError):  # reading tells of a dead rank
                rank.send(steps)
        return self.replies()

    def close(self, *, patient: bool) -> None:
        for rank in self._ranks:
            rank.close()
        _, alive = psutil.wait_procs(self._processes, timeout=_EXIT_TIMEOUT_S if patient else 0)
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
        psutil.wait_procs(alive, timeout=_EXIT_TIMEOUT_S)
        self._cleanup.close()

    def _failure(self, what: str) -> ContenderFailed:
        psutil.wait_procs(self._processes, timeout=1)  # a traceback may still be on its way
        logs = [f"--- {log.stem}\n{log.read_text()[-2000:]}" for log in sorted(self._folder.glob("*.log"))]
        return ContenderFailed("\n".join([f"{what}.", *logs]))


class Forked(Contender):
    """Ranks forked from a server that has done the imports and nothing else. They see torchrun's variables."""

    def __init__(self, work: Work, ranks: int, threads: int) -> None:
        super().__init__()
        context = multiprocessing.get_context("forkserver")
        optional = ["accelerate"] if find_spec("accelerate") else []
        context.set_forkserver_preload(["torch._dynamo", f"{__package__}.suite", *optional])
        port = self._reserve_port()
        for rank in range(ranks):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **place} if ranks > 1 else {}
            ours, theirs = context.Pipe()
            log = self._folder / f"rank {rank}.log"
            process = context.Process(target=_rank_main, args=(work, theirs, variables, threads, log))
            process.start()
            theirs.close()
            self._ranks.append(ours)
            self._processes.append(psutil.Process(process.pid))

    def _reserve_port(self) -> int:
        """Bind a free port without listening. On Linux, rank 0 can still listen on it, and nobody else is given it."""
        reservation = self._cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port: int = reservation.getsockname()[1]
        if sys.platform != "linux":
            reservation.close()
        return port


class UnderMpiexec(Contender):
    """Ranks that run `module` with the path of a socket to connect to."""

    def __init__(self, mpiexec: str, module: str, ranks: int, *arguments: str) -> None:
        super().__init__()
        address = str(self._folder / "turns")
        listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen(ranks)
        with open(self._folder / "mpiexec.log", "w") as log:
            command = [mpiexec, "-n", str(ranks), sys.executable, "-m", module, address, *arguments]
            launcher = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._processes.append(launcher)
        deadline = time.monotonic() + _REPLY_TIMEOUT_S
        try:
            while len(self._ranks) < ranks:
                if wait([listener], 0.2):
                    self._ranks.append(Connection(listener.accept()[0].detach()))
                elif launcher.poll() is not None or time.monotonic() > deadline:
                    raise self._failure("mpiexec did not start the ranks")
        except BaseException:
            self.close(patient=False)
            raise


def _rank_main(work: Work, controller: Connection, variables: dict[str, Any], threads: int, log: Path) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()}, OMP_NUM_THREADS=str(threads))
    os.chdir(log.parent)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Lightning read the rank when the server imported it.
    rank_zero_only.rank = variables.get("RANK", 0)  # type: ignore[attr-defined]
    torch.set_num_threads(threads)
    work(controller)
    close_world()  # multiprocessing skips atexit
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
