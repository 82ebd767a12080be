"""Resuming a fit that a limit had ended, or whose loaders and callbacks change along the way."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import SumMetric
from torchmetrics.wrappers import MinMaxMetric

from tests.moments import saving_at
from tests.ranks import run_ranks
from tests.toys import Toy, loader, trainer, weights


class EndsEpochsByHand(Toy):
    automatic_optimization = False

    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(ids) * self.training)
        self.optimizers().step()

    def validation_step(self, ids):
        self.log("val", 1.0)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()
        self.head.bias.data += 0.1

    def on_train_end(self):
        self.eval()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


class StopsAtStep(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 4


@pytest.mark.parametrize(("limits", "stoppers"), [({"max_steps": 4}, []), ({}, [StopsAtStep()])])
def test_what_ran_only_because_the_epoch_was_cut_short_is_taken_back(tmp_path, limits, stoppers):
    def train(path=None, stoppers=(), **limits):
        torch.manual_seed(0)
        run = trainer(max_epochs=9, callbacks=[EarlyStopping("val", patience=3), *stoppers], **limits)
        run.fit(model := EndsEpochsByHand(), loader(shuffle=True), loader(4), ckpt_path=path)
        run.save_checkpoint(tmp_path / "last.ckpt")
        return run.global_step, weights(model).tolist()

    def work():
        return train(), train(stoppers=stoppers, **limits)[0], train(tmp_path / "last.ckpt")

    unbroken, cut_at, resumed = run_ranks(work)[0]
    assert (unbroken[0], cut_at) == (12, 4) and resumed == unbroken


@pytest.mark.parametrize(("options", "epochs"), [({"patience": 1}, 2), ({"stopping_threshold": 2.0}, 1)])
def test_the_epoch_in_which_early_stopping_fired_is_the_last_unless_it_is_left_out(tmp_path, options, epochs):
    def steps(callbacks, path=None):
        run = trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=path is None)
        run.fit(EndsEpochsByHand(), loader(4), loader(4), ckpt_path=path)
        return run.global_step

    def work():
        first = steps([EarlyStopping("val", **options), ModelCheckpoint(tmp_path, "last")])
        return first, steps([EarlyStopping("val")], tmp_path / "last.ckpt"), steps([], tmp_path / "last.ckpt")

    assert run_ranks(work) == [(epochs, epochs, 3)] * 2


def test_callbacks_of_one_class_that_a_hook_adds_are_all_called():
    class Counts(Callback):
        batches = 0

        def on_train_batch_end(self, *_):
            self.batches += 1

    class Adds(Toy):
        def on_train_start(self):
            self.trainer.callbacks += [Counts(), Counts()]

    def work():
        run = trainer(max_epochs=1)
        run.fit(Adds(), loader(12, 2))
        return [callback.batches for callback in run.callbacks[-2:]], run.global_step

    for counts, steps in run_ranks(work):
        assert counts == [steps, steps] and steps > 0


def test_reloaded_loaders_are_built_as_the_unbroken_run_built_them(tmp_path):
    class Reloading(Toy):
        def train_dataloader(self):
            return DataLoader(torch.randperm(100)[:8] + 100 * self.current_epoch, 2)

    def seen(seed, path=None, callbacks=None):
        torch.manual_seed(seed)
        run = trainer(max_epochs=4, reload_dataloaders_every_n_epochs=2, callbacks=callbacks)
        run.fit(model := Reloading(), ckpt_path=path)
        return model.seen

    def work():
        path = tmp_path / "saved.ckpt"
        return seen(0, callbacks=saving_at("on_train_batch_end", 2, path))[3:] == seen(1, path)

    assert run_ranks(work) == [True, True]


def test_an_epoch_s_start_finds_the_module_as_new_and_a_callback_that_is_gone_leaves_nothing(tmp_path):
    class Building(Toy):
        size = 0

        def build(self):
            self.best = MinMaxMetric(SumMetric())

        def on_train_epoch_start(self):
            if self.size != 3:
                self.size, self.table = 3, object()

        def on_train_epoch_end(self):
            self.best.update(torch.tensor(10.0 - 15 * self.current_epoch))
            self.greatest = self.best.compute()["max"].item()

    def work():
        callbacks = [GradientAccumulationScheduler({0: 2}), ModelCheckpoint(tmp_path, "last")]
        trainer(callbacks=callbacks, enable_checkpointing=True).fit(Building(), loader())
        (run := trainer(max_epochs=2)).fit(model := Building(), loader(), ckpt_path=tmp_path / "last.ckpt")
        return hasattr(model, "table"), run.accumulate_grad_batches, model.greatest

    assert run_ranks(work) == [(True, 1, 20)] * 2
