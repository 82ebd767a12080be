"""A barrier among the ranks of one machine, made of POSIX semaphores in shared memory."""

import ctypes
import mmap
import os
import time
from collections.abc import Sequence

from lightning_lockstep.comm.segments import CACHE_LINE_BYTES, Exchange, share_memory
from lightning_lockstep.job.world import World

# A rank polls for this long before it sleeps. Waking a sleeper costs more than a whole exchange, and ranks with equal
# work arrive within this time of each other.
_SPIN_S = 0.002
_NAP_S = 0.05  # how often a sleeping rank checks whether another has failed


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class SharedBarrier:
    """Whatever a rank wrote before `wait` is visible to all others after it, on any processor.

    Each rank has two semaphores, used in turn: a fast rank can be one round ahead of a slow one, but never two.
    `memory[offset:]` holds `spare_bytes` for the caller's own use. All ranks of the world make one together.
    """

    def __init__(
        self, world: World, exchange: Exchange, machine: Sequence[int], channel: str, spare_bytes: int = 0
    ) -> None:
        self.offset = 2 * len(machine) * CACHE_LINE_BYTES
        self.memory: mmap.mmap = share_memory(exchange, world.rank, machine, self.offset + spare_bytes)
        self.turn = 0
        self._world = world
        self._channel = channel
        self._spin_s = _SPIN_S if len(os.sched_getaffinity(0)) >= len(machine) else 0.0

        # PyDLL keeps the GIL, which is cheaper for the calls that return at once.
        quick = ctypes.PyDLL(None)
        self._libc = ctypes.CDLL(None)
        self._post = quick.sem_post
        self._try_wait = quick.sem_trywait
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        me = machine.index(world.rank)
        turns = [
            [ctypes.c_void_p(base + (2 * index + turn) * CACHE_LINE_BYTES) for index in range(len(machine))]
            for turn in (0, 1)
        ]
        self._mine = [semaphores[me] for semaphores in turns]
        self._others = [semaphores[:me] + semaphores[me + 1 :] for semaphores in turns]
        for semaphore in self._mine:
            quick.sem_init(semaphore, 1, 0)
        exchange("sharing memory", None)

    def wait(self, name: str) -> None:
        """Return once all ranks of the machine have called. Raises the first cause if one of them has failed."""
        mine = self._mine[self.turn]
        others = self._others[self.turn]
        self.turn ^= 1
        for semaphore in others:
            self._post(semaphore)
        for _ in others:
            if self._try_wait(mine) != 0:  # Like all of libc's calls here, it returns 0 if it has succeeded.
                self._take(mine, name)

    def _take(self, semaphore: ctypes.c_void_p, name: str) -> None:
        spin_until = time.perf_counter() + self._spin_s
        while time.perf_counter() < spin_until:
            self._libc.sched_yield()
            if self._try_wait(semaphore) == 0:
                return
        if self._nap(semaphore):
            return
        with self._world.waiting(self._channel, name):
            while not self._nap(semaphore):
                self._world.check()

    def _nap(self, semaphore: ctypes.c_void_p) -> bool:
        """Sleep on the semaphore for a short while. Returns whether it was taken."""
        deadline = _Timespec(*divmod(time.time_ns() + int(_NAP_S * 1e9), 10**9))
        return self._libc.sem_timedwait(semaphore, ctypes.byref(deadline)) == 0
