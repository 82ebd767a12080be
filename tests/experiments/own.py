"""A user's own classes, for naming in `_target_`."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(L.LightningModule):
    def __init__(self, features=3, lr=0.1):
        super().__init__()
        self.layer = torch.nn.Linear(features, 1)
        self.lr = lr

    def training_step(self, batch, batch_idx):
        return (self.layer(batch[0]).squeeze(1) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class ChoosesItsRate(Regression):
    def __init__(self, lr=0.1):
        super().__init__(lr=0.01 if lr == "auto" else lr)


class Validated(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("val_error", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_error"}}

    def configure_callbacks(self):
        return L.pytorch.callbacks.EarlyStopping("val_error")


class FailsOnRank1(Regression):
    def training_step(self, batch, batch_idx):
        if self.global_rank == batch_idx == 1:
            raise ValueError("bad sample")
        return super().training_step(batch, batch_idx)


class Points(L.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.points = TensorDataset(torch.linspace(-1, 1, 33).view(11, 3), torch.arange(11) // 4)

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size)

    val_dataloader = train_dataloader
