"""Noting which samples each rank had, and collating them again into the joint batch or any part of it."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lightning_lockstep.comm import objects
from lightning_lockstep.data import rows
from lightning_lockstep.data.readers import Item
from lightning_lockstep.errors import ConfigurationError


@dataclass(frozen=True)
class LocalBatch:
    """One rank's share of one loader's batch. `samples` and `batch` are pickles, so each use gets new objects."""

    count: int
    indices: Any
    samples: bytes | None
    batch: bytes


class KeepingCollate:
    """A collate function that also saves each batch's samples, in a file that is named by the batch's hash.

    It takes a file, since collating may happen in a worker, or on another rank than the step.
    """

    def __init__(self, collate: Callable[[Any], Any], folder: Path) -> None:
        self._collate = collate
        self._folder = folder

    def __call__(self, samples: Any) -> Any:
        kept = objects.pack(samples) if isinstance(samples, list) else None  # first, since collating may edit them
        batch = self._collate(samples)
        if kept is not None:
            partial = self._folder / f"samples_{os.getpid()}"
            partial.write_bytes(kept)
            partial.replace(_samples_file(self._folder, batch))
        return batch


def source_of(loader: Any) -> Any:
    """The user's loader, which Lockstep wraps if it is a stream."""
    return getattr(loader, "__dict__", {}).get("source", loader)


def keep_samples(loader: Any, folder: Path) -> Any:
    inner = source_of(loader)
    if isinstance(inner, DataLoader) and inner._auto_collation and not isinstance(inner.collate_fn, KeepingCollate):
        inner.collate_fn = KeepingCollate(inner.collate_fn, folder)
    return loader


def samples_of(batch: Any, folder: Path) -> list[Any] | None:
    """The samples that `batch` was collated from, if they were kept."""
    file = _samples_file(folder, batch)
    return objects.unpack(file.read_bytes()) if file.exists() else None


def local_batch(item: Item | None, folder: Path) -> LocalBatch | None:
    """Keep what a loader gave this rank. Returns None if the loader has ended, or has no samples for this rank."""
    if item is None or item.plan is None or not item.plan.count:
        return None
    batch = item.batch
    count = item.plan.count
    file = _samples_file(folder, item.batch)
    samples = file.read_bytes() if file.exists() else None
    if item.plan.rows > count:  # One process does not pad.
        batch = rows.take_rows(batch, item.plan.rows, range(count))
        samples = samples and objects.pack(objects.unpack(samples)[:count])
    return LocalBatch(count, item.indices, samples, objects.pack(batch))


def joined(loader: Any, parts: Sequence[LocalBatch | None]) -> Any:
    """The batch that `loader` makes of all these samples."""
    given = [part for part in parts if part is not None]
    if not given:
        return None
    if all(part.samples for part in given):
        return loader.collate_fn([sample for part in given for sample in objects.unpack(part.samples or b"")])
    if len(given) == 1:
        return objects.unpack(given[0].batch)
    if isinstance(loader, DataLoader) and all(np.ndim(part.indices) == 1 for part in given):
        return _loaded(loader, [part.indices for part in given])
    counts = [part.count for part in given]
    try:
        return rows.regroup_rows([objects.unpack(part.batch) for part in given], counts, [np.arange(sum(counts))])[0]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigurationError(
            f"verify cannot join the ranks' batches into one, since they come ready-made and {_reason(error)}. "
            "Give it a DataLoader that has a `batch_size`, and does the padding in its `collate_fn`."
        ) from None


class Replay:
    """Takes a loader's place in one process. It has the length of the ranks' loaders, so schedules are theirs."""

    def __init__(
        self, loader: Any, length: int | None, this_epoch: Callable[[], list[list[LocalBatch | None]]]
    ) -> None:
        self.loader = loader
        self._length = length
        self._this_epoch = this_epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"{type(self.loader).__name__} has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for parts in self._this_epoch():
            yield joined(self.loader, parts)


def _loaded(loader: DataLoader[Any], indices: list[Any]) -> Any:
    """Load these indices again as one batch. It is for loaders whose samples could not be kept."""
    whole = np.concatenate(indices) if isinstance(indices[0], np.ndarray) else [i for each in indices for i in each]
    private = copy.copy(loader)
    vars(private).update({"batch_sampler" if loader._auto_collation else "sampler": [whole]}, _iterator=None)
    return next(iter(private))


def _samples_file(folder: Path, batch: Any) -> Path:
    digest = hashlib.blake2b(digest_size=16)
    for leaf in rows.leaves(batch):
        digest.update(objects.pack(leaf))
    return folder / f"samples_{digest.hexdigest()}"


def _reason(error: Exception) -> str:
    return f"a {error}" if isinstance(error, TypeError) else "their shapes differ"
