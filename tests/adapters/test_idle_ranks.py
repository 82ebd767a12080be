"""A rank without samples, or one that gives nothing, must not change what the others compute."""

import copy

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, trainer, weights


class Anneals(Toy):
    def build(self):
        self.steps = self.samples = 0

    def training_step(self, ids, index):
        self.steps += 1
        self.samples += len(ids)
        return self.loss(ids) * self.steps / 10


class Teaches(Toy):
    def build(self):
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def training_step(self, ids, index):
        self.teacher.weight.data.lerp_(self.body.weight.data, 0.5)
        return self.loss(ids) + (self.body.weight - self.teacher.weight).square().sum()


class ComputesAtTheEnd(Toy):
    def build(self):
        self.total = torchmetrics.SumMetric()

    def training_step(self, ids, index):
        if self.trainer.is_last_batch:
            self.total.compute()
        self.total.update(ids)
        return self.loss(ids)


class Recomputes(Toy):
    def build(self):
        self.first, self.second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def hidden(self, ids):
        return self.second(checkpoint(self.first, super().hidden(ids), use_reentrant=False).tanh())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Anneals, dict),
        (Teaches, dict),
        (ComputesAtTheEnd, dict),
        (Recomputes, lambda: {"sync_batchnorm": True}),
        (Toy, lambda: {"callbacks": [ModelPruning("l1_unstructured", amount=0.2, make_pruning_permanent=False)]}),
    ],
)
def test_weights_are_one_process_s(model, options):
    results = run_ranks(lambda: fitted(model(), loader(15, 4), max_epochs=3, **options()), 3)
    alone = {name: value for name, value in options().items() if name != "sync_batchnorm"}
    assert_all_equal(results, fitted(model(), loader(15, 12), "auto", max_epochs=3, **alone), 1e-8)


def test_a_count_of_steps_is_passed_on_and_a_count_of_samples_is_not():
    def train():
        model = Anneals()
        fitted(model, loader(5))
        return model.steps, model.samples

    assert run_ranks(train) == [(2, 3), (2, 2)]


def test_torch_s_differentiable_all_gather_survives():
    class Model(Toy):
        def hidden(self, ids):
            hidden = super().hidden(ids)
            return hidden - torch.stack(all_gather(hidden.mean(0))).mean(0)

    first, second = run_ranks(lambda: fitted(Model(), loader(9)))
    assert torch.equal(first, second)
    assert not torch.equal(first, weights(Model()))


@pytest.mark.parametrize("manual", [False, True])
def test_hooks_count_each_sample_once_and_may_compute(manual):
    class Model(Toy):
        def build(self):
            self.automatic_optimization = not manual
            self.count = torchmetrics.SumMetric()

        def training_step(self, ids, index):
            return None if 2 in ids and not manual else {"loss": self.loss(ids), "ids": ids}

        def on_train_batch_end(self, outputs, batch, index):
            if len(outputs["ids"]):
                self.count.update(len(outputs["ids"]))
            self.seen.append(int(self.count.compute()))

    def train():
        model = Model()
        fitted(model, loader(9))
        return model.seen

    assert run_ranks(train) == [[4, 8, 9] if manual else [2, 6, 7]] * 2


class Accumulates(Toy):
    def build(self):
        self.automatic_optimization = False

    def on_train_batch_start(self, batch, index):
        batch["target"] = batch["ids"]

    def training_step(self, batch, index):
        if 4 in batch["ids"]:
            return
        with self.optimizers().toggle_model(sync_grad=index % 2 == 1):
            self.manual_backward(self.loss(batch["target"]))
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_manual_accumulation_with_an_early_return_and_a_hook_that_prepares_the_batch():
    def train():
        model = Accumulates()
        trainer().fit(model, DataLoader([{"ids": index} for index in range(7)], batch_size=2))
        return weights(model)

    kept = DataLoader([{"ids": torch.arange(4)}, {"ids": torch.tensor([6])}], batch_size=None)
    assert_all_equal(run_ranks(train, 3), fitted(Accumulates(), kept, "auto"))
