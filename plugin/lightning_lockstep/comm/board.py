"""Small values that a rank posts for the others, which may take them later or never.

Unlike an exchange, this needs no other rank to take part, and any thread may use it.
"""

import time
import uuid
from typing import Any

import torch.distributed as dist

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.job import signatures

_POLL_S = 0.001


class Board:
    """All ranks make one together. Its values lie in the rendezvous store, and are signed since others can reach it."""

    def __init__(self, agreement: Agreement) -> None:
        self._world = agreement.world
        prefix = agreement.broadcast_object("making a board", uuid.uuid4().hex)
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, signatures.sign(self._world.signing_key, objects.pack(value)))  # type: ignore[arg-type]

    def take(self, key: str, name: str) -> Any:
        """Wait for the value. `name` completes "waiting in ..." in messages."""
        with self._world.waiting("the board", name):
            self._store.add(f"{key}/takers", 1)
            while not self.has([key]):
                self._pause()
            return objects.unpack(signatures.verified(self._world.signing_key, self._store.get(key)))

    def has(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def is_wanted_by_all(self, key: str, patience_s: float) -> bool:
        """Whether all other ranks come to `take` this value within that time."""
        deadline = time.monotonic() + patience_s
        while self._store.add(f"{key}/takers", 0) < self._world.size - 1:  # Adding 0 reads the counter.
            if time.monotonic() >= deadline:
                return False
            self._pause()
        return True

    def remove(self, key: str) -> None:
        self._store.delete_key(key)
        self._store.delete_key(f"{key}/takers")

    def _pause(self) -> None:
        time.sleep(_POLL_S)
        self._world.check()
