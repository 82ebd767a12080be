"""Finding out whether the ranks have the same data: the same data sets, or the same batches."""

import zlib
from collections.abc import Sized
from itertools import zip_longest
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.indices import as_array
from lightning_lockstep.data.structures import leaves
from lightning_lockstep.errors import ReplicaMismatchError

UNKNOWN = -1


def batch_checksums(batch: Any) -> list[int]:
    """A checksum for each leaf of the batch, or UNKNOWN for one that cannot be pickled."""
    checksums = []
    for leaf in leaves(batch):
        try:
            is_plain = isinstance(leaf, str | bytes | int | float | None)
            checksums.append(zlib.crc32(repr(leaf).encode() if is_plain else objects.pack(leaf)))
        except Exception:  # Pickling runs the user's code, which may raise anything.
            checksums.append(UNKNOWN)
    return checksums


class BatchComparison:
    """Tells a loader that nobody has sharded from shards that the user has made, which only their content can do."""

    def __init__(self, agreement: Agreement) -> None:
        self.batches = 0
        self._agreement = agreement
        self._has_content = False
        self._has_differed = False
        # For each leaf that has so far been the same on all ranks: its first checksum, and whether it has changed.
        self._common: dict[int, int] = {}
        self._changing: set[int] = set()

    def add(self, batch: Any) -> None:
        """All ranks call this with their batch of one step, or with an empty tuple if they have none."""
        everyone = self._agreement.exchange(Phase.LOAD, batch_checksums(batch))
        by_leaf = enumerate(zip_longest(*everyone, fillvalue=UNKNOWN))
        common = {place: found[0] for place, found in by_leaf if len(set(found)) == 1 and found[0] != UNKNOWN}
        self._has_content |= any(everyone)
        self._has_differed |= len(common) < max(map(len, everyone))
        earlier = self._common if self.batches else common
        self._common = {place: checksum for place, checksum in earlier.items() if place in common}
        self._changing.update(place for place, checksum in self._common.items() if checksum != common[place])
        self.batches += 1

    @property
    def are_equal(self) -> bool:
        """Whether all batches so far were the same on every rank."""
        return self._has_content and not self._has_differed

    @property
    def have_equal_samples(self) -> bool:
        """As `are_equal`, but augmentation may differ. It is enough that a part such as the labels changes alike."""
        return self.are_equal or not self._changing.isdisjoint(self._common)


def check_same_data(agreement: Agreement, dataset: Any, stage: str) -> None:
    """All ranks call this, and all raise if their data sets differ in length or are different subsets."""
    length = len(dataset) if isinstance(dataset, Sized) else None
    (first_length, first_subsets), *others = agreement.exchange("comparing data sets", (length, _subsets(dataset, 0)))
    for rank, (their_length, their_subsets) in enumerate(others, start=1):
        if their_length != first_length:
            raise ReplicaMismatchError(
                f"The {stage} data set has {first_length} samples on rank 0 and {their_length} on rank {rank}. Give "
                "every rank the whole data set, or pass use_distributed_sampler=False if you shard it yourself."
            )
        if their_subsets != first_subsets:
            raise ReplicaMismatchError(
                f"The {stage} data is another split on rank {rank} than on rank 0, so samples would leak between "
                "training and validation. Seed the split, as in random_split(..., generator=torch.Generator()"
                ".manual_seed(0)), or make it in setup(), where all ranks share one random state."
            )


def _subsets(dataset: Any, depth: int) -> list[int]:
    """A checksum for each Subset in the data set, also under wrappers such as one that adds a transform."""
    if depth > 8:
        return []
    if isinstance(dataset, ConcatDataset):
        inner = list(dataset.datasets)
    else:
        inner = [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, Dataset)]
    found = [checksum for part in inner for checksum in _subsets(part, depth + 1)]
    if isinstance(dataset, Subset):
        indices = as_array(dataset.indices)
        found.append(zlib.crc32(repr(indices.tolist()).encode() if indices.dtype == object else indices.tobytes()))
    return found
