"""Signals and checkpoints at awkward moments, checkpoints that differ or are damaged, and the user's own errors."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.adapters.test_resume import Dropping
from tests.moments import ALL_HOOKS, Moments, saving, terminate
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, loader, rank, trainer, weights


class Listing(Dropping):
    def build(self):
        self.losses = []

    def on_train_batch_end(self, outputs, batch, index):
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        torch.stack(self.losses)
        self.losses.clear()


def fitter(kind, **options):
    def fit(path, callbacks):
        torch.manual_seed(path is not None)
        saves = any(isinstance(callback, OnExceptionCheckpoint) for callback in callbacks)
        run = trainer(devices=2, max_epochs=2, callbacks=callbacks, enable_checkpointing=saves, **options)
        run.fit(model := kind(), loader(11, shuffle=True), loader(7, shuffle=True), ckpt_path=path)
        return weights(model)

    return fit


@pytest.mark.parametrize(
    ("kind", "options", "moments"),
    [
        (Dropping, {"num_sanity_val_steps": 2}, ["setup", "on_sanity_check_start", "on_train_start"]),
        (Dropping, {"val_check_interval": 1}, ["on_validation_start", "on_train_epoch_end"]),
        (Listing, {}, ["on_validation_start"]),
    ],
    ids=["before the first batch", "in a validation", "before a hook that needs the epoch's lists"],
)
def test_a_signal_and_another_in_the_next_set_up_change_nothing(tmp_path, kind, options, moments):
    def work():
        fit = fitter(kind, **options)
        unbroken = fit(None, [calls := Moments(ALL_HOOKS)])
        for name in moments:
            path = terminate(fit, tmp_path / name, calls.names.index(name), victim=1)
            terminate(fit, tmp_path / name, 0, victim=0, path=path)
            assert torch.equal(fit(path, []), unbroken), name

    run_ranks(work)


def test_checkpoints_from_before_a_batch_resume_with_that_batch(tmp_path):
    def work():
        fit = fitter(Dropping, num_sanity_val_steps=1, accumulate_grad_batches=2, max_steps=4)
        unbroken = fit(None, [saver := saving(tmp_path)])
        starts = [number for number, name in enumerate(saver.names) if name == "on_train_batch_start"]
        for number in (0, saver.names.index("on_validation_end"), *starts[:4]):
            torch.testing.assert_close(fit(tmp_path / f"{number}.ckpt", []), unbroken, rtol=0, atol=1e-12)

    run_ranks(work)


def test_an_error_in_the_hook_that_ends_a_resumed_epoch_is_the_user_s(tmp_path):
    def work():
        fitter(Listing)(None, [saver := saving(tmp_path)])
        fitter(Listing)(tmp_path / f"{saver.names.index('on_validation_end')}.ckpt", [])

    for outcome in try_ranks(work):
        assert "stack expects a non-empty" in outcome.error


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def work():
        for name, count, epochs in (("first", 4, 1), ("later", 4, 2), ("other", 3, 1)):
            (run := trainer(max_epochs=epochs)).fit(Toy(), loader(count, 4))
            run.save_checkpoint(folder / f"{name}.ckpt")

    run_ranks(work, 1)
    whole = (folder / "first.ckpt").read_bytes()
    for name, content in (("copy", whole), ("cut", whole[: len(whole) * 3 // 4]), ("empty", b""), ("text", b"no")):
        (folder / f"{name}.ckpt").write_bytes(content)
    return folder


class NeverTrains(Toy):
    def training_step(self, ids, index):
        raise AssertionError("a step ran")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["first", None, "first"], "ranks 0, 2 loaded {}/first.ckpt (step 1); rank 1 found no checkpoint"),
        (["first", "absent"], "rank 1 cannot find {}/absent.ckpt"),
        (["first", "later"], "rank 1 loaded {}/later.ckpt (step 2)"),
        (["first", "other"], "The steps are equal, but the contents are not"),
        (["first", "cut"], "{}/cut.ckpt is truncated or corrupt, so rank 1"),
        (["empty"], "{}/empty.ckpt is truncated or corrupt"),
        (["text"], "{}/text.ckpt is truncated or corrupt"),
        (["absent", "absent"], "Checkpoint file not found: {}/absent.ckpt"),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, list) else "",
)
def test_ranks_that_cannot_load_one_checkpoint_stop_and_say_why(saved, names, words):
    def work():
        trainer(max_epochs=3).fit(NeverTrains(), loader(), ckpt_path=names[rank()] and saved / f"{names[rank()]}.ckpt")

    for outcome in try_ranks(work, len(names)):
        assert words.format(saved) in outcome.error


def test_copies_of_a_checkpoint_may_have_other_paths(saved):
    run_ranks(lambda: trainer(max_epochs=2).fit(Toy(), loader(), ckpt_path=saved / ["first.ckpt", "copy.ckpt"][rank()]))


def test_a_last_checkpoint_that_only_rank_zero_finds_is_left_as_it_was(saved, tmp_path):
    (tmp_path / "0").mkdir()
    path = shutil.copy(saved / "first.ckpt", tmp_path / "0" / "on_exception.ckpt")

    def work():
        run = trainer(max_epochs=3, callbacks=OnExceptionCheckpoint(tmp_path / str(rank())), enable_checkpointing=True)
        run.fit(NeverTrains(), loader(), ckpt_path="last")

    assert all("rank 1 found no checkpoint" in outcome.error for outcome in try_ranks(work))
    assert path.read_bytes() == (saved / "first.ckpt").read_bytes()


@pytest.mark.parametrize(("size", "words"), [(2, "rank 0 found no checkpoint"), (1, "no HPC checkpoint was found")])
def test_an_hpc_checkpoint_that_a_rank_lacks(saved, tmp_path, size, words):
    (tmp_path / "1").mkdir()
    shutil.copy(saved / "first.ckpt", tmp_path / "1" / "hpc_ckpt_1.ckpt")

    def work():
        trainer(max_epochs=3, default_root_dir=tmp_path / str(rank())).fit(NeverTrains(), loader(), ckpt_path="hpc")

    assert all(words in outcome.error for outcome in try_ranks(work, size))
