"""`rescue_dir`: what survivors save, and which fits go on from it."""

import gzip
import io
import os
import resource
import signal
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from omegaconf import OmegaConf
from torch import nn

from lightning_lockstep import LockstepStrategy
from lightning_lockstep.adapters.checkpoints.rescue_folder import model_digest
from lightning_lockstep.adapters.checkpoints.writing import has_torchs_format
from lightning_lockstep.errors import ConfigurationError
from tests.adapters.test_budget import Ordinary, costs, samples
from tests.chaos.survival import Plan, play
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, plain, trainer

KILL = Plan("kill", "shared_memory", size=3, next_size=2, rank=0, batch=7, calls=0, room=0)
PLANS = {
    "rank 0, with a shuffle to come": KILL,
    "in an accumulation window": replace(KILL, where="distributed", accumulation=3, rank=1, next_size=3),
    "in an epoch's first window": replace(KILL, batch=6, accumulation=2, own_generator=True, workers=1),
    "in manual optimization, before a validation": replace(KILL, size=2, rank=1, batch=4, calls=2200, is_manual=True),
}


@pytest.mark.parametrize("name", PLANS)
def test_a_run_that_loses_a_rank_ends_as_an_unbroken_one(name):
    assert play(PLANS[name]) == []


class Mortal(Toy):
    """Rank 1 calls `strike` in one step."""

    def __init__(self, step=None, strike=None, width=4):
        super().__init__()
        self.save_hyperparameters({"width": width, "batch_size": 1 if step is None else 2})
        self.step, self.strike, self.first_step = step, strike or partial(send, signal.SIGKILL), None

    def training_step(self, ids, index):
        self.first_step = self.global_step if self.first_step is None else self.first_step
        if (self.global_step, self.global_rank) == (self.step, 1):
            self.strike()
        return self.loss(ids)


def send(number):
    os.kill(os.getpid(), number)


def fit(folder, model, ckpt_path=None, **options):
    trainer({"rescue_dir": folder, "split_batches": True}, **options).fit(model, loader(30, 3), ckpt_path=ckpt_path)
    return model.first_step, torch.cat([weight.detach().flatten() for weight in model.parameters()])


def steps_in(folder):
    return [torch.load(path)["global_step"] for path in folder.glob("*.ckpt")]


class Gzipped(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, content := io.BytesIO())
        Path(path).write_bytes(gzip.compress(content.getvalue()))

    def load_checkpoint(self, path, *_, **__):
        return torch.load(io.BytesIO(gzip.decompress(Path(path).read_bytes())))


def test_a_writer_of_the_users_own_writes_the_rescue_also_from_behind_a_background_writer(tmp_path):
    try_ranks(lambda: fit(tmp_path, Mortal(4), plugins=AsyncCheckpointIO(Gzipped())))
    results = run_ranks(lambda: fit(tmp_path, Mortal(), plugins=AsyncCheckpointIO(Gzipped())))
    assert [first_step for first_step, _ in results] == [4, 4]
    assert not has_torchs_format(AsyncCheckpointIO(Gzipped()))  # or its errors would call a sound file corrupt


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_nested_hyperparameters_tell_models_apart(kind):
    def digest(rate, batch_size):
        model = Toy()
        model.save_hyperparameters({"config": kind({"rates": [rate], "batch_size": batch_size})})
        return model_digest(model)

    assert digest(0.1, 4) == digest(0.1, 8) != digest(0.001, 4)


def test_one_survivor_saves_and_the_next_fit_says_so_and_clears_the_folder(tmp_path):
    outcomes = try_ranks(lambda: fit(tmp_path, Mortal(4)), 3)
    assert [outcome.exit_code for outcome in outcomes] == [1, -signal.SIGKILL, 1]
    assert sum("has saved step 4" in outcome.output for outcome in outcomes) == 1
    assert "Rank 1" in outcomes[0].error and steps_in(tmp_path) == [4]
    try_ranks(lambda: fit(tmp_path, Mortal(6)))
    assert steps_in(tmp_path) == [6]
    outcomes = try_ranks(lambda: fit(tmp_path, Mortal()))
    assert "Resuming from the rescued step 6" in outcomes[0].output
    assert_all_equal([outcome.value[1] for outcome in outcomes], plain(Toy(), loader(30, 3)))
    assert list(tmp_path.iterdir()) == []
    assert run_ranks(lambda: fit(tmp_path, Mortal())[0]) == [0, 0]


@pytest.mark.parametrize(("given", "taken"), [(2, 4), (7, 7)])
def test_the_later_of_it_and_ckpt_path_is_taken(tmp_path, given, taken):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    run_ranks(lambda: fit(None, Mortal(), callbacks=[saver], enable_checkpointing=True))
    try_ranks(lambda: fit(tmp_path / "rescue", Mortal(4)))
    assert run_ranks(lambda: fit(tmp_path / "rescue", Mortal(), tmp_path / f"step={given}.ckpt")[0]) == [taken] * 2


def test_another_model_leaves_it_alone(tmp_path):
    def work():
        wider = Mortal()
        wider.unused = nn.Parameter(torch.zeros(2), requires_grad=False)
        with notices() as told:
            first_steps = [fit(tmp_path, model)[0] for model in (Mortal(width=5), wider)]
        return first_steps, sum("rescued from another model" in text for text in told)

    try_ranks(lambda: fit(tmp_path, Mortal(4)))
    assert run_ranks(work) == [([0, 0], 2), ([0, 0], 0)]
    assert steps_in(tmp_path) == [4]


@pytest.mark.parametrize(("strike", "step"), [(partial(send, signal.SIGTERM), 5), (lambda: 1 / 0, 4)])
def test_pre_emption_and_an_error_are_rescued_too(tmp_path, strike, step):
    assert all(outcome.error for outcome in try_ranks(lambda: fit(tmp_path, Mortal(4, strike))))
    assert steps_in(tmp_path) == [step]


def test_a_survivor_finishes_the_hooks_that_follow_an_update(tmp_path):
    class Counting(Mortal):
        def build(self):
            self.register_buffer("finished", torch.zeros(()))

        def on_train_batch_end(self, *_):
            if self.global_step == 4:
                send(signal.SIGKILL) if self.global_rank else time.sleep(2)
            self.finished += 1

    try_ranks(lambda: fit(tmp_path, Counting()))
    (saved,) = map(torch.load, tmp_path.glob("*.ckpt"))
    assert (saved["global_step"], saved["state_dict"]["finished"]) == (4, 4)


def test_a_fit_that_was_told_to_stop_trains_no_further(tmp_path):
    class Stopping(Mortal):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 4

        def on_train_end(self):
            if self.global_rank and self.first_step == 0:
                self.strike()

    try_ranks(lambda: fit(tmp_path, Stopping(), max_epochs=2))
    assert steps_in(tmp_path) == [4]
    assert run_ranks(lambda: fit(tmp_path, Stopping(), max_epochs=2)[0]) == [None, None]


def test_a_save_that_fails_leaves_the_earlier_file_and_the_first_cause(tmp_path):
    def with_a_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.RLIM_INFINITY))
        fit(tmp_path, Mortal(6))

    try_ranks(lambda: fit(tmp_path, Mortal(4)))
    survivor, _ = try_ranks(with_a_full_disk)
    assert "could not rescue step 6" in survivor.output and "RankFailedError: Rank 1" in survivor.error
    assert steps_in(tmp_path) == [4]


def test_a_healthy_step_makes_no_more_collectives_and_is_not_sharded(tmp_path):
    class Whole(Toy):
        def on_train_batch_end(self, *_):
            assert type(self.trainer.optimizers[0].state) is defaultdict

    def work():
        fitted(Whole(), loader(), {"rescue_dir": tmp_path})
        return costs(Ordinary, loader(samples()), strategy={"rescue_dir": tmp_path, "transport": "distributed"})

    assert run_ranks(work) == [{3}] * 2


def test_what_cannot_be_rescued_is_refused(tmp_path):
    class Fetching(Toy):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    def work():
        for model, folder, message in ((Fetching(), tmp_path, "dataloader_iter"), (Toy(), file, "cannot be used")):
            with pytest.raises(ConfigurationError, match=message):
                fitted(model, loader(), {"rescue_dir": folder}, devices=1)

    (file := tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="a lost rank would take its part"):
        LockstepStrategy(rescue_dir=tmp_path, shard_optimizer=True)
    with pytest.raises(ConfigurationError, match="rescue_dir='' is not valid"):
        LockstepStrategy(rescue_dir="")
    run_ranks(work, 1)


def test_num_nodes_follows_torchrun():
    def work():
        os.environ.update(
            TORCHELASTIC_RUN_ID="test", LOCAL_WORLD_SIZE="1", LOCAL_RANK="0", GROUP_RANK=os.environ["RANK"]
        )
        (run := trainer({"split_batches": True}, devices=1, num_nodes=5)).fit(model := Toy(), loader(11, 4))
        return run.num_nodes, torch.cat([weight.detach().flatten() for weight in model.parameters()])

    nodes, by_rank = zip(*run_ranks(work), strict=True)
    assert nodes == (2, 2)
    assert_all_equal(by_rank, plain(Toy(), loader(11, 4)))
