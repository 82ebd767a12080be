"""A rank without samples, or one that gives nothing, must not change what the others compute."""

import copy

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Toy, assert_all_equal, fitted, loader, stands_in, trainer, weights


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


def test_the_user_s_own_counters_see_a_stand_in_s_batch():
    def train():
        model = Anneals()
        fitted(model, loader(5))
        return model.steps, model.samples

    assert run_ranks(train) == [(2, 3), (2, 3)]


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


HOOKS = (
    *("on_before_batch_transfer", "on_train_batch_start", "training_step", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
)


def test_every_rank_runs_every_hook_once_and_knows_when_it_stands_in():
    def noting(name):
        def hook(self, *args):
            self.calls.append((name, self.trainer.strategy.is_standing_in))
            return getattr(Toy, name)(self, *args)

        return hook

    def train():
        model, run = type("Noting", (Toy,), {name: noting(name) for name in HOOKS} | {"calls": []})(), trainer()
        assert not run.strategy.is_standing_in
        model.on_train_epoch_end = lambda: model.calls.append(("epoch end", run.strategy.is_standing_in))
        run.fit(model, loader(5))
        return model.calls

    for position, calls in enumerate(run_ranks(train)):
        stands = (False, position == 1)
        assert calls == [*((name, flag) for flag in stands for name in HOOKS), ("epoch end", False)]


class SetsItsRate(Toy):
    def training_step(self, ids, index):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / (1 + self.global_step)
        self.head.bias.requires_grad_(self.global_step != 2)
        self.schedule = {"weight": getattr(self, "schedule", {"weight": 1})["weight"] * 0.9}
        return self.loss(ids) * self.schedule["weight"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_whatever_state_a_step_keeps_it_keeps_on_every_rank(transport):
    results = run_ranks(lambda: fitted(SetsItsRate(), loader(13), {"transport": transport}, max_epochs=3), 3)
    assert_all_equal(results, fitted(SetsItsRate(), loader(13, 6), "auto", max_epochs=3))


def test_a_stand_in_leaves_no_gradient_and_the_common_random_stream_alone():
    class Noisy(Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index + 0 * torch.randint(9, ())

    class Model(Toy):
        def build(self):
            self.rare = nn.Parameter(torch.ones(()))

        def training_step(self, ids, index):
            return self.loss(ids) * torch.rand(()) * (self.rare if stands_in(self) else 1)

        def on_train_batch_end(self, *_):
            self.seen.append(torch.get_rng_state())

    def train():
        trainer({"unused_parameters": "ignore"}).fit(model := Model(), DataLoader(Noisy(), 2))
        return torch.equal(*model.seen), model.rare.item()

    assert run_ranks(train) == [(True, 1), (True, 1)]


def test_metrics_leave_a_stand_in_s_batch_out_wherever_they_are_kept_and_follow_a_reset():
    class Model(Toy):
        def build(self):
            self.plain = {"sums": [torchmetrics.SumMetric()]}
            self.every_batch = torchmetrics.CatMetric()
            self.several = torchmetrics.MetricCollection([torchmetrics.SumMetric(), torchmetrics.MaxMetric()])

        def training_step(self, ids, index):
            assert self.plain["sums"][0](ids.double()) == ids.sum()
            self.several.update(ids.double())
            self.every_batch.update(ids)
            return self.loss(ids)

        def on_train_batch_end(self, *_):
            self.seen.append(self.every_batch.compute().view(-1).tolist())
            self.every_batch.reset()

        def on_train_epoch_end(self):
            self.seen.append(
                [float(total) for total in (self.plain["sums"][0].compute(), *self.several.compute().values())]
            )

    def train():
        trainer(max_epochs=2).fit(model := Model(), loader(5))
        return model.seen

    assert run_ranks(train) == [[[0, 1, 2, 3], [4], [10, 10, 4], [0, 1, 2, 3], [4], [20, 20, 4]]] * 2


def test_in_evaluation_a_rank_without_samples_sits_the_batch_out():
    class Model(Toy):
        def test_step(self, ids, index):
            self.seen += ids.tolist()

    def test():
        trainer().test(model := Model(), loader(5), verbose=False)
        return model.seen

    assert run_ranks(test) == [[0, 1, 4], [2, 3]]


def test_a_stand_in_can_read_back_what_it_logged():
    class Model(Toy):
        def training_step(self, ids, index):
            self.log(f"value_{index}", 1.0)
            self.seen.append(f"value_{index}" in self.trainer.callback_metrics)
            return self.loss(ids)

    def work():
        fitted(model := Model(), loader(5))
        return model.seen

    assert run_ranks(work) == [[True, True]] * 2
