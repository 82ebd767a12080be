"""Whoever asks for a checkpoint and whenever, a resume does all that comes after its point, and nothing before it."""

import logging
import random
import signal
from contextlib import suppress

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, Dataset

from tests.adapters.test_resume import Augmented
from tests.chaos.resume import WAYS, sweep
from tests.chaos.resumed_fits import RECIPES
from tests.moments import saving_at
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, plain, rank, trainer, weights


@pytest.mark.parametrize(("way", "recipe"), list(zip(WAYS, RECIPES[::-1], strict=True)))
def test_a_part_of_the_sweep_over_all_hooks(way, recipe):
    rounds, problems = sweep(recipe, way, most=12 if way in ("checkpoint", "SIGTERM") else 4)
    assert rounds >= 4 and problems == []


def test_a_hook_that_saves_as_the_first_epoch_starts_keeps_what_it_has_set():
    assert sweep("accumulation", "checkpoint", each=2, only="the module's on_train_epoch_start") == (2, [])


class Counting(Toy):
    def build(self):
        self.by_hand, self.ended = torchmetrics.SumMetric(), []
        self.pair = torchmetrics.MetricCollection({"a": torchmetrics.CatMetric(), "b": torchmetrics.CatMetric()})

    def training_step(self, ids, index):
        self.by_hand.update(len(ids))
        self.pair.update(ids)
        self.log("count", float(len(ids)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return self.loss(ids)

    def on_train_epoch_end(self):
        counts = self.by_hand.compute(), self.trainer.callback_metrics["count"], *map(len, self.pair.compute().values())
        self.ended.append(list(map(int, counts)))
        self.by_hand.reset()
        self.pair.reset()


def test_an_epoch_that_max_steps_cut_short_ends_with_the_totals_of_all_its_samples(tmp_path):
    def train(path, **options):
        (run := trainer(**options)).fit(model := Counting(), loader(23), ckpt_path=path)
        run.save_checkpoint(tmp_path / "last.ckpt")
        return model.ended

    def work():
        return [train(None, max_steps=2), train(tmp_path / "last.ckpt", max_steps=2)]

    assert run_ranks(work)[0] == [[[8] * 4], []]
    assert run_ranks(lambda: train(tmp_path / "last.ckpt"), 3)[0] == [[23] * 4]


def test_a_checkpoint_that_the_user_saves_after_an_error_repeats_the_window(tmp_path):
    class Failing(Toy):
        def training_step(self, ids, index):
            return self.loss(ids) if index != 5 else 1 / 0

    def work():
        run = trainer({"start_method": "fork"}, accumulate_grad_batches=4)
        with suppress(ZeroDivisionError):
            run.fit(Failing(), loader(16))
        run.save_checkpoint(tmp_path / "last.ckpt")
        trainer(accumulate_grad_batches=4, devices=1).fit(model := Toy(), loader(16), ckpt_path=tmp_path / "last.ckpt")
        return weights(model)

    assert_all_equal(run_ranks(work, 1), plain(Toy(), loader(16), accumulate=4))


def test_the_metrics_that_a_failed_rank_took_along_are_named(tmp_path):
    class Failing(Counting):
        def on_train_batch_start(self, ids, index):
            assert (index, rank()) != (2, 1)

    def resume():
        with notices() as told:
            trainer().fit(model := Counting(), loader(23), ckpt_path=tmp_path / "on_exception.ckpt")
        return told, model.ended[0][1]

    options = {"callbacks": [OnExceptionCheckpoint(tmp_path)], "enable_checkpointing": True}
    assert "had given to self.by_hand" in try_ranks(lambda: fitted(Failing(), loader(23), **options))[0].output
    (told,), count = run_ranks(resume)[0]
    assert "had given to self.by_hand" in told and count == 23


def test_weights_that_the_user_s_hooks_have_swapped_for_a_validation_are_not_saved(tmp_path):
    class Swapping(Toy):
        is_preempted = False

        def on_validation_start(self):
            self.kept = self.head.weight.detach().clone()
            self.head.weight.data.zero_()

        def validation_step(self, ids):
            self.log("val", self.loss(ids))
            if self.is_preempted:
                signal.raise_signal(signal.SIGTERM)

        def on_validation_end(self):
            self.head.weight.data.copy_(self.kept)

    def work():
        (first := Swapping()).is_preempted = True
        with suppress(SystemExit):
            savers = [OnExceptionCheckpoint(tmp_path), EarlyStopping("val")]
            trainer(max_epochs=2, callbacks=savers, enable_checkpointing=True).fit(first, loader(), loader())
        resumed = trainer(max_epochs=2, devices=2)
        resumed.fit(model := Swapping(), loader(), loader(), ckpt_path=tmp_path / "on_exception.ckpt")
        return weights(model)

    assert_all_equal(run_ranks(work), plain(Toy(), [*loader(11, 4)] * 2))


def test_a_checkpoint_from_a_batch_s_start_has_the_random_state_from_before_it_was_loaded(tmp_path):
    def train(seed, path=None, callbacks=None):
        torch.manual_seed(seed)
        random.seed(seed)
        trainer(max_epochs=2, callbacks=callbacks).fit(model := Toy(), DataLoader(Augmented(), 2, True), ckpt_path=path)
        return model.seen

    def work():
        path = tmp_path / "saved.ckpt"
        return [train(0, callbacks=saving_at("on_train_batch_start", n, path))[n:] == train(1, path) for n in (0, 1, 3)]

    assert run_ranks(work) == [[True] * 3] * 2


def test_what_a_hook_has_set_on_the_data_set_and_the_trainer_comes_back(tmp_path):
    class Shifted(Dataset):
        shift = 0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index + self.shift

    class Scheduling(Toy):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.shift = 3 + self.current_epoch
            self.trainer.gradient_clip_val = 0.01
            self.body.requires_grad_(False)

    def work():
        path = tmp_path / "saved.ckpt"
        unbroken = fitted(Scheduling(), DataLoader(Shifted(), 2), callbacks=saving_at("on_train_batch_end", 0, path))
        trainer().fit(model := Scheduling(), DataLoader(Shifted(), 2), ckpt_path=path)
        return torch.equal(weights(model), unbroken)

    assert run_ranks(work) == [True, True]


def test_a_call_that_is_left_over_and_lacks_what_an_earlier_hook_kept_is_reported(tmp_path):
    class Timing(Toy):
        def on_train_batch_start(self, *_):
            self.began = [0]

        def on_train_batch_end(self, *_):
            self.began.pop()

    def work():
        path = tmp_path / "saved.ckpt"
        unbroken = fitted(Timing(), loader(), callbacks=saving_at("on_train_batch_end", 1, path))
        with notices() as told:
            trainer().fit(model := Timing(), loader(), ckpt_path=path)
        return torch.equal(weights(model), unbroken), ["on_train_batch_end of the module" in text for text in told]

    assert run_ranks(work)[0] == (True, [True])


def test_a_model_checkpoint_holds_no_outputs_and_resumes_with_a_progress_bar(tmp_path):
    class Teaching(Toy):
        def on_train_batch_end(self, outputs, ids, index):
            self.head.bias.data += outputs["loss"] * len(ids) / 10

        def validation_step(self, ids):
            pass

    def work():
        logging.disable(logging.INFO)
        savers = [ModelCheckpoint(tmp_path, "batch", every_n_train_steps=2), ModelCheckpoint(tmp_path, "validation")]
        ends = []
        for name in (None, "batch", "validation"):
            options = {"callbacks": savers, "enable_checkpointing": True} if name is None else {}
            run = trainer(val_check_interval=2, enable_progress_bar=True, **options)
            run.fit(model := Teaching(), loader(6), loader(4), ckpt_path=name and tmp_path / f"{name}.ckpt")
            ends.append(weights(model))
        return ends

    (ends,) = run_ranks(work, 1)
    assert_all_equal(ends, ends[0])
    assert torch.load(tmp_path / "batch.ckpt")["lockstep"]["ranks"][0]["last_batch"] is None
