"""Checking that an index means the same sample on every rank."""

import zlib
from collections.abc import Sized
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.errors import ReplicaMismatchError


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
        indices = np.asarray(dataset.indices)
        found.append(zlib.crc32(repr(indices.tolist()).encode() if indices.dtype == object else indices.tobytes()))
    return found
