"""Means that a module works out itself at the end of an epoch, from what it collected."""

import pytest
import torch

from tests.ranks import run_ranks
from tests.toys import Toy, loader, trainer


class Collects(Toy):
    def on_train_epoch_start(self):
        self.seen, self.validated = [], []

    def validation_step(self, ids):
        self.validated += ids.tolist()

    def on_validation_epoch_end(self):
        self.log("validated", torch.tensor(self.validated).double().mean())  # NaN on a rank without samples
        self.log("own weight", float(self.global_rank), batch_size=1)

    def on_train_epoch_end(self):
        self.log("trained", torch.tensor([each for ids in self.seen for each in ids]).double().mean())


def test_each_rank_s_mean_counts_for_its_samples():
    def fit():
        run = trainer(max_epochs=2)
        run.fit(Collects(), loader(11), loader(2))
        return {name: value.item() for name, value in run.callback_metrics.items()}

    assert run_ranks(fit, 3) == [pytest.approx({"trained": 5, "validated": 0.5, "own weight": 1})] * 3
