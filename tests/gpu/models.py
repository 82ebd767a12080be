"""Variants of the toy model that read nothing back from their device."""

import torch
from torch import nn

from tests.toys import Toy


class Logged(Toy):
    def hidden(self, ids):
        ids = ids.to(self.body.weight.dtype)
        return self.body(torch.stack([ids.sin(), ids.cos(), (ids / 3).sin()], dim=1)).tanh()

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(ids))
        self.log("most", ids.max().double(), reduce_fx="max")
        return loss

    def validation_step(self, ids, index):
        self.log("validation", self.loss(ids), batch_size=len(ids))


class WithAdam(Logged):
    fused = None

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, fused=self.fused)


class ByTokens(Logged):
    def training_step(self, ids, index):
        tokens = ids % 3
        return {"loss": (self.errors(ids) * tokens).sum() / tokens.sum().clamp(min=1), "weight": tokens.sum()}


class Normalised(Logged):
    norm_class = nn.BatchNorm1d

    def build(self):
        self.first, self.middle, self.second = self.norm_class(2), nn.Linear(2, 2), self.norm_class(2, momentum=None)

    def hidden(self, ids):
        return self.second(self.middle(self.first(super().hidden(ids).view(-1, 2, 2))).tanh()).flatten(1)


class Unsynced(Logged):
    """Its BatchNorm layers see only the data, so their running statistics can be one process's."""

    def build(self):
        self.norm, self.other = nn.BatchNorm1d(1), nn.BatchNorm1d(1, momentum=0.3)

    def hidden(self, ids):
        x = torch.stack([ids, ids % 3], dim=1).unsqueeze(1).to(self.body.weight.dtype)
        for layer in (self.norm, self.other, self.norm):
            layer(x := x + x.sin())
        return super().hidden(ids)


class Penalised(Normalised):
    def loss(self, ids):
        hidden = Logged.hidden(self, ids).view(-1, 2, 2)
        energy = self.head(self.second(self.middle(self.first(hidden)).tanh()).flatten(1)).tanh()
        (force,) = torch.autograd.grad(energy.sum(), hidden, create_graph=True)
        return (force - hidden).square().mean() + energy.square().mean()

    def validation_step(self, ids, index):
        self.log("validation", super().loss(ids), batch_size=len(ids))


class Converted(Normalised):
    norm_class = nn.SyncBatchNorm


class Branching(Normalised):
    """Sample 2, and so one rank in one step, uses a parameter that comes between the two norms in backward."""

    def build(self):
        super().build()
        self.rare = nn.Parameter(torch.ones(()))
        self.middle.register_forward_hook(self.branch)

    def on_before_batch_transfer(self, ids, _):
        self.has_rare = 2 in ids
        return ids

    def hidden(self, ids):
        self.is_rare = (ids == 2).view(-1, 1, 1)
        return super().hidden(ids)

    def branch(self, layer, inputs, output):
        return output + self.rare * self.is_rare if self.has_rare else output


class Deep(Logged):
    """Its gradients outweigh its activations, and half of them are in small tensors."""

    def __init__(self, width=256, optimizer=torch.optim.SGD):
        self.width, self.optimizer_class = width, optimizer
        super().__init__()
        self.float()

    def build(self):
        sizes = [4, *[self.width] * 4, *[self.width // 2] * 12, 4]
        self.layers = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))

    def hidden(self, ids):
        return self.layers(super().hidden(ids))

    def training_step(self, ids, index):
        return self.loss(ids)

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=1e-3)


def state_of(model):
    return torch.cat([value.cpu().double().flatten() for value in model.state_dict().values()])
