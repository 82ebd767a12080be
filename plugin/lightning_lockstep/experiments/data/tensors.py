"""What the built-in data sets share: tensors in memory, served in an order that depends on the seed alone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, RandomSampler


class EpochSampler(RandomSampler):
    """Shuffles as DistributedSampler does, by seed and epoch.

    Lightning's `ddp` puts that sampler in place of any RandomSampler, so it sees the same global batches as the rest.
    """

    def __init__(self, dataset: Any, seed: int):
        super().__init__(dataset)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(torch.randperm(len(self), generator=generator).tolist())


class InMemory(LightningDataModule):
    """(inputs, labels) for training and for testing. Files are read at once, so a bad one fails before ranks start."""

    def __init__(self, train_set: Any, test_set: Any, batch_size: int, seed: int, collate: Callable | None = None):
        super().__init__()
        self.train_set = train_set
        self.test_set = test_set
        self.batch_size = batch_size
        self.seed = seed
        self.collate = collate

    def train_dataloader(self) -> DataLoader:
        sampler = EpochSampler(self.train_set, self.seed)
        return DataLoader(self.train_set, self.batch_size, sampler=sampler, collate_fn=self.collate)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, self.batch_size, collate_fn=self.collate)
