"""Modules and data for `test_losses.py`. The modules are written for one device, and tell Lockstep nothing.

Each file has modules, and functions `(count, batch_size)` that return a loader of that many samples.
"""

import lightning as L
import torch


class Module(L.LightningModule):
    """Logs all that `losses` returns, and trains on the one named "loss"."""

    learning_rate = 0.02

    def losses(self, batch):
        raise NotImplementedError

    def batch_size(self, batch):
        """By default, Lightning finds it."""
        return None

    def training_step(self, batch):
        losses = self.losses(batch)
        for name, loss in losses.items():
            self.log(f"train_{name}", loss, on_step=True, on_epoch=True, batch_size=self.batch_size(batch))
        return losses["loss"]

    def validation_step(self, batch):
        for name, loss in self.losses(batch).items():
            self.log(f"val_{name}", loss, batch_size=self.batch_size(batch))

    def configure_optimizers(self):
        # Adam would hide a gradient that is wrong by a constant factor.
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate, momentum=0.5)
