"""Modules that keep the promise or break it in known ways. They are in float32, as users' are."""

import random

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset


def loader(count=23, batch_size=4, **options):
    return DataLoader(torch.arange(count), batch_size=batch_size, **options)


class Sound(L.LightningModule):
    def __init__(self, middle=None, optimizer=torch.optim.SGD, lr=0.1):
        super().__init__()
        self.optimizer, self.lr = optimizer, lr
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body, self.head = nn.Linear(2, 8), nn.Linear(8, 3)
        self.middle = middle or nn.Identity()

    def forward(self, ids):
        return self.head(self.middle(self.body(torch.stack([ids.sin(), ids.cos()], dim=1))).tanh())

    def errors(self, ids):
        return (self(ids) - (ids % 5)[:, None] / 4).square().mean(dim=1)

    def training_step(self, ids, index):
        return self.errors(ids).mean()

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class EveryDropout(nn.Module):
    """The bias of the attention's keys has a gradient of zero, whose rounding Adam turns into a full step."""

    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True)
        self.recurrent = nn.GRU(4, 4, num_layers=2, dropout=0.5, batch_first=True)
        self.dropout = nn.Dropout1d(0.5)

    def forward(self, x):
        x = checkpoint(self.attention, F.dropout(x, 0.5).view(-1, 2, 4), use_reentrant=False)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return self.dropout(self.recurrent(x)[0]).flatten(1)


def noise():
    return Calls(lambda x: x + torch.randn_like(x))


def numpy_noise():
    return Calls(lambda x: x + torch.tensor(np.random.rand(*x.shape), dtype=x.dtype))


def idle_draw():
    return Calls(lambda x: x if random.random() < 2 else -x)


def functional_batch_norm():
    return Calls(lambda x: F.batch_norm(x, None, None, training=True))


class Summed(Sound):
    def training_step(self, ids, index):
        return self.errors(ids).sum()


class SlightlySummed(Sound):
    def training_step(self, ids, index):
        loss = self.errors(ids).mean()
        loss += 1e-3 * self(ids).square().sum()
        return loss


class Masked(Sound):
    def masked(self, ids):
        mask = ids % 7 >= 3
        return (self.errors(ids) * mask).sum() / mask.sum(), mask.sum()

    def training_step(self, ids, index):
        return self.masked(ids)[0]


class Weighted(Masked):
    def training_step(self, ids, index):
        return dict(zip(("loss", "weight"), self.masked(ids), strict=True))


class Contrastive(Masked):
    def contrast(self, left, right):
        return F.cross_entropy(left @ right.T, torch.arange(len(left)))

    def training_step(self, ids, index):
        return self.contrast(self(ids), self(2 * ids))


class Everything(Contrastive):
    def training_step(self, ids, index):
        return super().training_step(ids, index) + self.masked(ids)[0] + 0.1 * self.errors(ids).sum()


class RootMeanSquare(Sound):
    def training_step(self, ids, index):
        return self.errors(ids).mean().sqrt()


class ScalesRate(Weighted):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1 * self.trainer.world_size)


class WarmsUp(Summed):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-4)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1e4)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(Sound):
    """Two optimizers, of which the second has the loss that `reduce` makes."""

    def __init__(self, reduce):
        super().__init__()
        self.automatic_optimization, self.reduce = False, reduce

    def training_step(self, ids, index):
        for optimizer, reduce in zip(self.optimizers(), (torch.mean, self.reduce), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(reduce(self.errors(ids)))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.body, self.head)]


class Ragged(IterableDataset):
    """Sequences of several lengths. If it `shards`, each rank gets a run of them."""

    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        start = 20 * torch.distributed.get_rank() if self.shards else 0
        return (torch.arange(start + index, start + index + 1 + index // 3) for index in range(7 + start // 20))


class Padded:
    """A batch that cannot be sliced or joined."""

    def __init__(self, sequences):
        self.ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True)


class OnStream(Sound):
    def __init__(self, shards):
        super().__init__()
        self.shards = shards

    def train_dataloader(self):
        return DataLoader(Ragged(self.shards), batch_size=3, collate_fn=Padded)

    def training_step(self, batch, index):
        return super().training_step(batch.ids.sum(dim=1), index)


class OnTwoLoaders(Sound):
    def training_step(self, batch, index):
        return self.errors(batch["left"]).mean() + self.errors(2 * batch["right"]).sum()
