"""Counting the bytes that each simulated device holds."""

import threading
import weakref
from collections import Counter

import torch


class Ledger:
    """Live and peak bytes by device index. A storage counts once, so views are free."""

    def __init__(self) -> None:
        self.live: Counter[int] = Counter()
        self.peak: Counter[int] = Counter()
        self._storages: dict[int, tuple[weakref.ref, int, int]] = {}
        self._lock = threading.RLock()  # the garbage collector can release a storage while `add` holds the lock

    def add(self, storage: torch.UntypedStorage, index: int) -> None:
        """Count a storage until it is freed, or count it again after it was resized."""
        key, size = id(storage), storage.nbytes()
        with self._lock:
            watch, index, before = self._storages.get(key) or (
                weakref.ref(storage, lambda _: self._release(key)),
                index,
                0,
            )
            self._storages[key] = (watch, index, size)
            self.live[index] += size - before
            self.peak[index] = max(self.peak[index], self.live[index])

    def reset_peaks(self) -> None:
        with self._lock:
            self.peak = self.live.copy()

    def _release(self, key: int) -> None:
        with self._lock:
            _, index, size = self._storages.pop(key)
            self.live[index] -= size


LEDGER = Ledger()
