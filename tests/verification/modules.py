"""Modules that keep the promise or break it in known ways. They are in float32, as users' are."""

import random
import time

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanSquaredError

from lightning_lockstep import gather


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


@torch.library.custom_op("verification_tests::fused_dot", mutates_args=())
def fused_dot(values: torch.Tensor, factors: torch.Tensor, normalise: bool) -> torch.Tensor:
    """A reduction out of Lockstep's sight, as a fused kernel's is."""
    return (values * factors).sum() / (factors.sum() if normalise else 1)


def _keep_factors(ctx, inputs, output):
    _, factors, normalise = inputs
    ctx.factors = factors / (factors.sum() if normalise else 1)


fused_dot.register_autograd(lambda ctx, gradient: (gradient * ctx.factors, None, None), setup_context=_keep_factors)


def fused_sum(values):
    return fused_dot(values, torch.ones_like(values), False)


class Summed(Sound):
    def training_step(self, ids, index):
        return fused_sum(self.errors(ids))


class SlightlySummed(Sound):
    def training_step(self, ids, index):
        loss = self.errors(ids).mean()
        loss += 1e-3 * fused_sum(self(ids).square())
        self.log("loss", loss)
        return loss


class Masked(Sound):
    def masked(self, ids):
        mask = ids % 7 >= 3
        return fused_dot(self.errors(ids), mask.float(), True), mask.sum()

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
        return super().training_step(ids, index) + self.masked(ids)[0] + 0.1 * fused_sum(self.errors(ids))


class PartlyExact(Contrastive):
    """Its masked term does not combine by the ranks' shares, but Lockstep makes it exact."""

    def training_step(self, ids, index):
        labels = torch.where(ids % 7 >= 3, ids % 3, -100)
        loss = F.cross_entropy(self(ids), labels) + super().training_step(ids, index)
        self.log("loss", loss)
        return loss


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
        return self.errors(batch["left"]).mean() + fused_sum(self.errors(2 * batch["right"]))


class Logs(Sound):
    """It logs values that are exact, in training and in validation."""

    def __init__(self, middle=None):
        super().__init__(middle)
        self.training_rmse = MeanSquaredError(squared=False)
        self.validation_rmse = MeanSquaredError(squared=False)

    def step(self, stage, ids):
        loss = self.errors(ids).mean()
        metric = getattr(self, f"{stage}_rmse")
        metric(self(ids)[:, 0], ids / 9)
        self.log_dict({f"{stage}_loss": loss, f"{stage}_rmse": metric}, on_step=True, on_epoch=True)
        return loss

    def training_step(self, ids, index):
        return self.step("training", ids)

    def validation_step(self, ids, index, dataloader_idx=0):
        self.step("validation", ids)


class LogsWrongly(Logs):
    def training_step(self, ids, index):
        self.log("median", np.median(self.errors(ids).detach().numpy()))
        return super().training_step(ids, index)

    def validation_step(self, ids, index):
        errors = self.errors(ids)
        self.log("noisy", (errors + torch.rand(len(ids))).mean())
        self.log("scaled", errors.mean() * self.trainer.world_size)
        super().validation_step(ids, index)


class LogsTheRun(Logs):
    """None of these values can be compared as it is."""

    def training_step(self, ids, index):
        start = time.perf_counter()
        loss = super().training_step(ids, index)
        self.log("throughput", len(ids) / (time.perf_counter() - start))
        self.log_dict({"rank": float(self.global_rank), "ranks": float(self.trainer.world_size)})
        self.log("own", loss, rank_zero_only=True)
        self.log("nan", float("nan"))
        return loss


class KeepsOutputs(Sound):
    """At the end of validation it logs a median, which the end of the training epoch needs."""

    def __init__(self, gathers, middle=None):
        super().__init__(middle)
        self.gathers = gathers
        self.outputs = []

    def validation_step(self, ids, index):
        self.outputs.append(self.errors(ids))
        self.log("mean", self.outputs[-1].mean())

    def on_validation_epoch_end(self):
        errors = torch.cat(self.outputs)
        self.log("median", np.median((gather(errors) if self.gathers else errors).numpy()))
        self.outputs.clear()

    def on_train_epoch_end(self):
        self.log("copy", self.trainer.callback_metrics["median"])


class AssumesEqualSizes(Logs):
    """It counts the ranks alike, which is right on even batches only."""

    def step(self, stage, ids):
        loss = self.errors(ids).mean()
        self.log(stage, np.mean(self.errors(ids).tolist()), on_step=True, on_epoch=False, batch_size=1)
        return {"loss": loss, "weight": 1}
