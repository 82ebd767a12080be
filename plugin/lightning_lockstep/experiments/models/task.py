"""The LightningModule of all the built-in networks. It knows nothing of the strategy that runs it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics.classification import MulticlassAccuracy

from lightning_lockstep.experiments.data.lines import PADDING_LABEL


class Classifier(LightningModule):
    """Trains `network` on (inputs, labels) batches, with one label for each image or for each token.

    The network's scores have the labels' shape and then one dimension for the classes. A label of -100 is padding.
    """

    def __init__(self, network: nn.Module, lr: float = 3e-3, weight_decay: float = 0.01):
        super().__init__()
        self.network = network
        self.lr = lr
        self.weight_decay = weight_decay
        self.accuracy = MulticlassAccuracy(average="micro", ignore_index=PADDING_LABEL, validate_args=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = functional.cross_entropy(*self._scores_and_labels(batch))
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        scores, labels = self._scores_and_labels(batch)
        self.accuracy.update(scores.argmax(dim=1), labels)
        self.log("test_accuracy", self.accuracy)
        count = int((labels != PADDING_LABEL).sum())
        self.log("test_loss", functional.cross_entropy(scores, labels), sync_dist=True, batch_size=count)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=self.weight_decay)
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            return optimizer
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _scores_and_labels(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        inputs, labels = batch
        return self(inputs).flatten(0, -2), labels.flatten()
