"""Losses for a model whose batches are sample ids. They read nothing from a device."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from tests.toys import Toy, loader, weights


class Classifier(Toy):
    """It has 4 tokens a sample, of 3 classes. Samples 2 and 3, one rank's batch, have no labels in `gappy`."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def build(self):
        self.tokens, self.spread = nn.Linear(4, 12), nn.Parameter(torch.tensor([0.3, 0.8]))
        self.register_buffer("by_class", torch.tensor([0.25, 1.0, 3.0]))
        self.register_buffer("first_two", torch.tensor([0.5, 2.0, 0.0]))

    def hidden(self, ids):
        ids = ids.to(self.body.weight.dtype)
        return self.body(torch.stack([ids.sin(), ids.cos(), (ids / 3).sin()], dim=1)).tanh()

    def scores(self, ids):
        return self.tokens(self.hidden(ids)).view(-1, 4, 3)

    def labels(self, ids, gappy=False):
        places = torch.arange(4, device=ids.device)
        lengths = (ids * ids % 4 + 1) * (ids // 2 != 1) if gappy else ids * ids % 5 % 4 + 1
        return ((ids[:, None] + places) % 3).masked_fill(places >= lengths[:, None], -100)

    def by_token(self, ids, gappy=False, **options):
        return F.cross_entropy(self.scores(ids).flatten(0, 1), self.labels(ids, gappy).flatten(), **options)

    def by_sample(self, ids, **options):
        return F.cross_entropy(self.scores(ids)[:, 0], ids * ids % 5 % 3, **options)

    def by_pixel(self, ids, gappy=False, **options):
        scores, labels = self.scores(ids).transpose(1, 2).unflatten(2, (2, 2)), self.labels(ids, gappy).view(-1, 2, 2)
        return F.cross_entropy(scores, labels, **options)

    def weightless(self, ids, **options):
        """Samples 2 and 3 are of the class that weighs nothing."""
        return F.cross_entropy(self.scores(ids)[:, 0], (ids % 2).where(ids // 2 != 1, 2), self.first_two, **options)

    def squares(self, ids):
        return self.errors(ids).mean()

    def loss(self, ids):
        return LOSSES[self.kind](self, ids) if isinstance(self.kind, str) else self.kind(self, ids)

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log_dict({"for the epoch": 2 * loss}, on_step=False, on_epoch=True, batch_size=len(ids))
        return loss


class Manual(Classifier):
    def __init__(self, kind):
        super().__init__(kind)
        self.automatic_optimization = False

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        self.log("loss", loss, on_step=True, on_epoch=True)


ALONE = {
    "ordinary": lambda m, ids: m.by_sample(ids),
    "class weights": lambda m, ids: m.by_sample(ids, weight=m.by_class),
    "tokens": lambda m, ids: m.by_token(ids),
    "a rank without labels": lambda m, ids: m.by_token(ids, gappy=True),
    "another ignore_index": lambda m, ids: m.by_sample(ids, ignore_index=1).nan_to_num(),
    "NLL": lambda m, ids: F.nll_loss(m.scores(ids).log_softmax(2).transpose(1, 2), m.labels(ids)),
    "smoothing": lambda m, ids: m.by_token(ids, gappy=True, label_smoothing=0.2),
    "pixels": lambda m, ids: m.by_pixel(ids, gappy=True, weight=m.by_class, label_smoothing=0.1),
    "a class that weighs nothing": lambda m, ids: m.weightless(ids),
    "the same with smoothing": lambda m, ids: m.weightless(ids, label_smoothing=0.1),
}
COMPOUND = {
    "scaled": lambda m, ids: -(m.by_token(ids, gappy=True) * -3) / 2,
    "taken from a number": lambda m, ids: 1 - m.by_token(ids) / 4,
    "with a mean": lambda m, ids: 0.7 * m.by_token(ids, label_smoothing=0.1) + m.squares(ids),
    "with a mean, and no labels": lambda m, ids: m.by_pixel(ids, gappy=True).nan_to_num() + m.squares(ids),
    "three divisors": lambda m, ids: m.by_token(ids, True) + m.by_sample(ids, weight=m.by_class) - m.by_pixel(ids) / 4,
    "used twice": lambda m, ids: (once := m.by_token(ids)) + 0.5 * (once + m.squares(ids)),
    "stacked": lambda m, ids: torch.stack([m.by_token(ids), m.by_sample(ids), m.squares(ids)]).mean(),
    "stacked with factors": lambda m, ids: (
        torch.stack([m.by_token(ids), m.by_sample(ids), m.squares(ids)]) * m.by_class
    ).sum(),
    "learned factors": lambda m, ids: (
        (-m.spread[0]).exp() * (m.by_token(ids) + m.squares(ids))
        + m.by_sample(ids, weight=m.by_class) / (1 + m.spread[1] ** 2)
        + m.spread.mean()
    ),
}
OTHERS = {
    "a sum": lambda m, ids: m.errors(ids).sum() / 10,
    "a sum by the length": lambda m, ids: m.errors(ids).sum() / len(ids),
    "masked, with a root": lambda m, ids: ((m.errors(ids) * (ids % 3 + 1)).sum() / (ids % 3 + 1).sum()).sqrt(),
    "by class": lambda m, ids: (m.scores(ids).sigmoid().sum((0, 1)) / (m.scores(ids).square().sum((0, 1)) + 1)).mean(),
    "the worst and a spread": lambda m, ids: m.errors(ids).max() + m.hidden(ids).var(),
}
LOSSES = ALONE | COMPOUND | OTHERS


class Seen(L.Callback):
    """Takes down the gradients, losses and logged values that hooks see."""

    def __init__(self):
        self.values = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.values.append(module.body.weight.grad.flatten().clone())

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.values += [*outputs.values(), trainer.callback_metrics["loss_step"]]

    def on_train_epoch_end(self, trainer, module):
        self.values += [value for _, value in sorted(trainer.callback_metrics.items())]


def history(model, make_trainer, ranks=None, count=13, **options):
    """All that a fit shows, and the weights that it ends with. With `ranks`, one process does their work."""
    seen = Seen()
    make_trainer(callbacks=[seen], **{"max_epochs": 2, **options}).fit(model, loader(count, 2 * (ranks or 1)))
    return torch.cat([torch.as_tensor(value).cpu().double().flatten() for value in (*seen.values, weights(model))])
