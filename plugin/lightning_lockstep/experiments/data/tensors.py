"""What the built-in data sets share: tensors in memory, served in an order that depends on the seed alone."""

from collections.abc import Iterator

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, TensorDataset


class EpochSampler(RandomSampler):
    """Shuffles as DistributedSampler does, by seed and epoch.

    Lightning's `ddp` puts that sampler in place of any RandomSampler, so it sees the same global batches as the rest.
    """

    def __init__(self, dataset: TensorDataset, seed: int):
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

    def __init__(self, train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], batch_size: int, seed: int):
        super().__init__()
        self.train_set = TensorDataset(*train)
        self.test_set = TensorDataset(*test)
        self.batch_size = batch_size
        self.seed = seed

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, sampler=EpochSampler(self.train_set, self.seed))

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, self.batch_size)
