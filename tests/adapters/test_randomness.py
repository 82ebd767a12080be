"""Hooks, samplers and optimizers draw alike on all ranks. Loading and the step do not."""

import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, rank, stands_in, trainer, weights


class NoisyGradients(Toy):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            parameter.grad += 0.1 * (torch.randn_like(parameter) + np.random.randn() + random.gauss(0, 1))


class Langevin(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.1 * torch.randn_like(parameter)
        return loss


class NoisyOptimizer(Toy):
    def configure_optimizers(self):
        return Langevin(self.parameters(), lr=0.1)


class NoisyManualStep(NoisyOptimizer):
    def build(self):
        self.automatic_optimization = False

    def on_after_backward(self):
        self.head.bias.grad += torch.randn(())

    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(ids))
        self.optimizers().step()


class PermutedRows(Toy):
    def on_train_batch_end(self, *_):
        self.body.weight.data.copy_(self.body.weight.data[torch.randperm(4)])


class Pruned(Toy):
    def on_train_epoch_end(self):
        prune.random_unstructured(self.body, "weight", 0.25)
        prune.remove(self.body, "weight")


class RandomlyFrozen(Toy):
    def on_train_batch_start(self, ids, index):
        self.body.requires_grad_(random.random() < 0.5)


@pytest.mark.parametrize(
    "kind", [NoisyGradients, NoisyOptimizer, NoisyManualStep, PermutedRows, Pruned, RandomlyFrozen]
)
def test_what_hooks_and_optimizers_draw_is_one_process_s(kind):
    def train(strategy, size):
        L.seed_everything(1, verbose=False)
        with notices() as told:
            found = fitted(kind(), loader(19, size, shuffle=True), strategy, max_epochs=3)
        assert told == []
        return found

    assert_all_equal(run_ranks(lambda: train(None, 2), 3), train("auto", 6))


def test_a_bare_optimizer_in_a_manual_step_draws_alike_and_the_step_does_not():
    class Noisy(torch.optim.Optimizer):
        def step(self, closure=None):
            self.param_groups[0]["params"][0].data += torch.randn(())

    class Model(NoisyManualStep):
        def configure_optimizers(self):
            return Noisy(self.parameters(), {})

        def training_step(self, ids, index):
            self.manual_backward(self.loss(ids))
            self.optimizers(use_pl_optimizer=False).step()
            self.seen.append(torch.rand(()).item())

    def train():
        return fitted(model := Model(), loader(8)), model.seen

    (first, first_draws), (second, second_draws) = run_ranks(train)
    assert torch.equal(first, second)
    assert len({*first_draws, *second_draws}) == 4


def test_a_hook_that_shuffles_the_data_set_loses_no_sample():
    class Model(Toy):
        def on_train_epoch_start(self):
            random.shuffle(self.trainer.train_dataloader.dataset)

    def train():
        fitted(model := Model(), DataLoader(list(range(11)), 2), max_epochs=3)  # The ranks began with other seeds.
        return [sample for batch in model.seen for sample in batch]

    assert sorted(sample for seen in run_ranks(train, 3) for sample in seen) == sorted([*range(11)] * 3)


def draws():
    return [torch.rand((), dtype=torch.float64).item(), random.random(), np.random.rand()]


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor(draws(), dtype=torch.float64)


class AugmentedStream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in range(2))


class Drawing(Toy):
    """Notes every number that is drawn on the rank's own stream in `seen`, and on the common one in `common`."""

    def build(self):
        self.common = []

    def on_before_batch_transfer(self, batch, index):
        self.seen += batch.flatten().tolist() + draws()
        return batch

    on_after_batch_transfer = on_before_batch_transfer

    def training_step(self, batch, index):
        self.seen += draws()
        return self.loss(torch.arange(2))

    validation_step = predict_step = training_step

    def on_train_batch_start(self, *_):
        self.common += draws()

    on_validation_batch_start = on_predict_batch_start = on_train_batch_end = on_train_batch_start


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Augmented, AugmentedStream])
def test_loading_transfer_hooks_and_steps_differ_by_rank_and_other_hooks_do_not(dataset, workers):
    def work():
        L.seed_everything(1, verbose=False)
        model, run, data = Drawing(), trainer(max_epochs=2), DataLoader(dataset(), 1, num_workers=workers)
        run.fit(model, data, data)
        run.predict(model, data)
        return model.seen, model.common

    (first, common), (second, other_common) = run_ranks(work)
    assert common == other_common
    assert len(first) == 150 and len({*first, *second, *common}) == 2 * 120 + len(common)  # Each batch is noted twice.


def test_a_hook_s_seed_decides_the_next_steps_draws():
    class Model(Drawing):
        def on_validation_start(self):
            L.seed_everything(7, verbose=False)
            self.seen = []

        def on_validation_end(self):
            self.by_validation = [*getattr(self, "by_validation", []), self.seen.copy()]

    def work():
        trainer(max_epochs=2).fit(model := Model(), loader(8), loader(8))
        return model.by_validation

    first, second = run_ranks(work)
    assert first[0] == first[1] and second[0] == second[1] and first != second


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_end", "on_validation_start", "on_train_end"])
def test_weights_that_only_rank_0_draws_reach_all_ranks_with_a_notice(hook):
    class Model(NoisyGradients):
        def validation_step(self, ids, index):
            self.log("loss", self.loss(ids))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    def redraw(run, model, *_):
        if run.is_global_zero:
            model.head.reset_parameters()

    def train(strategy, size):
        L.seed_everything(1, verbose=False)
        run = trainer(strategy, max_epochs=2, callbacks=[LambdaCallback(**{hook: redraw})])
        with notices() as told:
            run.fit(model := Model(), loader(19, size, shuffle=True), loader(5, size))
        return weights(model), run.callback_metrics["loss"].item(), told

    by_rank, (expected, loss, _) = run_ranks(lambda: train(None, 2), 3), train("auto", 6)
    assert_all_equal([found for found, _, _ in by_rank], expected)
    assert by_rank[0][1] == pytest.approx(loss)
    assert ["drew more random numbers" in text for text in by_rank[0][2]] == [True]


def test_uneven_draws_that_change_no_weight_get_no_notice_and_leave_later_draws_equal():
    class Model(NoisyGradients):
        def on_train_batch_start(self, ids, index):
            torch.rand(700 * rank() + stands_in(self))

        def training_step(self, ids, index):
            self.seen.append(torch.rand(()).item())
            return self.loss(ids)

    def train():
        with notices() as told:
            return fitted(model := Model(), loader(19)), model.seen, told

    (first, first_draws, told), (second, second_draws, _) = run_ranks(train)
    assert torch.equal(first, second) and told == []
    assert len({*first_draws, *second_draws}) == 10


def test_a_resume_is_exact_with_dropout_augmentation_and_hooks_that_draw(tmp_path):
    class Model(NoisyGradients):
        def hidden(self, ids):
            return nn.functional.dropout(super().hidden(ids), 0.3) + np.random.randn() * random.random()

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                random.seed(4)

    class Saving(L.Callback):
        def on_train_batch_end(self, run, *_):
            run.save_checkpoint(tmp_path / f"{run.global_step}.ckpt")

    def train(seed, path=None, **options):
        L.seed_everything(seed, verbose=False)
        trainer(max_epochs=3, **options).fit(model := Model(), loader(11, shuffle=True), ckpt_path=path)
        return weights(model)

    def work():
        unbroken = train(0, callbacks=[Saving()])
        return [torch.equal(train(1, tmp_path / f"{step}.ckpt"), unbroken) for step in range(1, 9)]

    assert run_ranks(work) == [[True] * 8] * 2


@pytest.mark.parametrize("seeds_differ", [False, True])
def test_after_a_call_the_ranks_generators_are_equal_if_they_were_before(seeds_differ):
    def work():
        torch.manual_seed(rank() * seeds_differ)
        fitted(Drawing(), loader(8))
        return torch.rand(()).item()

    assert len(set(run_ranks(work))) == 1 + seeds_differ


class NoiseAfterADraw(Toy):
    def on_after_backward(self):
        if self.trainer.is_global_zero and self.global_step == 5:
            torch.randn(5)

    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            parameter.grad.add_(torch.randn_like(parameter), alpha=0.01)


class RateAfterADraw(Toy):
    def on_train_epoch_start(self):
        if self.trainer.is_global_zero:
            random.random()
        self.trainer.optimizers[0].param_groups[0]["lr"] = random.uniform(0.01, 0.1)


@pytest.mark.parametrize("kind", [NoiseAfterADraw, RateAfterADraw])
def test_an_uneven_draw_that_reaches_the_weights_only_with_the_next_update_is_no_drift(kind):
    def train(strategy, size):
        L.seed_everything(1, verbose=False)
        return fitted(kind(), loader(32, size), strategy, max_epochs=2)

    expected = train("auto", 4)
    for shards in ("auto", False):
        assert_all_equal(run_ranks(partial(train, {"shard_optimizer": shards}, 2)), expected)
