"""Two hosts on one machine: network namespaces that are joined by a slow link, and to nothing else."""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.experiments.benchmark import relay


class NoHosts(LockstepError):
    """This machine, or this user, cannot make network namespaces."""


@dataclass(frozen=True)
class Host:
    namespace_path: str
    address: str

    def enter(self) -> None:
        """Move the calling thread, and all that it starts from now on, to this host."""
        with open(self.namespace_path) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), relay.CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self.namespace_path)


@contextmanager
def two_hosts(delay_s: float) -> Iterator[tuple[Host, ...]]:
    """Every packet between them takes `delay_s`, in either direction."""
    if sys.platform != "linux":
        raise NoHosts(f"network namespaces need Linux, and this is {sys.platform}")
    command = [sys.executable, "-I", "-S", relay.__file__, str(delay_s)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        try:
            try:
                paths = json.loads(said := process.stdout.readline())
            except ValueError:
                raise NoHosts(
                    f"network namespaces cannot be made ({said.strip()}). They need root, `ip` and /dev/net/tun"
                ) from None
            yield tuple(map(Host, paths, relay.ADDRESSES))
        finally:
            process.kill()
