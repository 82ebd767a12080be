"""Counting the bytes that each simulated device holds."""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass

import torch


@dataclass
class _Entry:
    reference: weakref.ref  # It is kept for its callback.
    device_index: int
    size_bytes: int = 0


class Ledger:
    """Live and peak bytes by device index. A storage counts once, so views are free."""

    def __init__(self) -> None:
        self.live: Counter[int] = Counter()
        self.peak: Counter[int] = Counter()
        self._storages: dict[int, _Entry] = {}  # by the storage's id
        self._lock = threading.RLock()  # the garbage collector can release a storage while `add` holds the lock

    def add(self, storage: torch.UntypedStorage, index: int) -> None:
        """Count a storage until it is freed, or count it again after it was resized."""
        key = id(storage)
        size_bytes = storage.nbytes()
        with self._lock:
            if key not in self._storages:
                self._storages[key] = _Entry(weakref.ref(storage, lambda _: self._release(key)), index)
            entry = self._storages[key]
            index = entry.device_index
            self.live[index] += size_bytes - entry.size_bytes
            entry.size_bytes = size_bytes
            self.peak[index] = max(self.peak[index], self.live[index])

    def reset_peaks(self) -> None:
        with self._lock:
            self.peak = self.live.copy()

    def _release(self, key: int) -> None:
        with self._lock:
            entry = self._storages.pop(key)
            self.live[entry.device_index] -= entry.size_bytes


LEDGER = Ledger()
