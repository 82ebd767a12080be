"""`verify` from the outside. Every call forks its processes from one warm interpreter."""

import math
import os
import random
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_lockstep import LockstepError, LockstepStrategy, verify
from lightning_lockstep.errors import ConfigurationError
from tests.verification import modules as m
from tests.verification.modules import loader

pytestmark = [pytest.mark.interpreters, pytest.mark.timeout(120)]

ADAM = {"optimizer": torch.optim.Adam, "lr": 1e-3}
SOUND = {
    "dropout under Adam": lambda: verify(m.Sound(m.EveryDropout(), **ADAM), loader(shuffle=True), devices=3),
    "synced batch norm": lambda: verify(m.Sound(nn.BatchNorm1d(8), **ADAM), loader(), sync_batchnorm=True),
    "weight, accumulated": lambda: verify(m.Weighted(), loader(), accumulate_grad_batches=2),
    "manual": lambda: verify(m.Manual(torch.mean), loader(11)),
    "a stream that shards itself": lambda: verify(m.OnStream(shards=True)),
    "a stream that is dealt": lambda: verify(m.OnStream(shards=False), strategy=LockstepStrategy(shard_iterables=True)),
}
CAUSES = {
    "a warm-up": (lambda: verify(m.WarmsUp(), loader()), ["summed_loss"]),
    "a small term": (lambda: verify(m.SlightlySummed(**ADAM), loader()), ["summed_loss"]),
    "manual": (lambda: verify(m.Manual(m.fused_sum), loader()), ["summed_loss"]),
    "two loaders": (lambda: verify(m.OnTwoLoaders(), {"left": loader(), "right": loader(8, 2)}), ["summed_loss"]),
    "beside an exact term": (lambda: verify(m.PartlyExact(), loader()), ["couples_samples"]),
    "functional": (
        lambda: verify(m.Weighted(nn.Sequential(m.functional_batch_norm(), m.idle_draw())), loader()),
        ["batch_norm"],
    ),
    "synced": (lambda: verify(m.Masked(nn.BatchNorm1d(8)), loader(), sync_batchnorm=True), ["other_weights"]),
    "numpy": (lambda: verify(m.Sound(m.numpy_noise()), loader()), ["random"]),
    "all": (
        lambda: verify(m.Everything(nn.Sequential(nn.BatchNorm1d(8), m.noise())), loader(24), devices=3),
        ["summed_loss", "batch_norm", "other_weights", "couples_samples", "random"],
    ),
}
NOT_COMPARED = {
    "one device": lambda: verify(m.Sound(), loader(), devices=1),
    "no step ran": lambda: verify(m.Sound(), loader(), limit_train_batches=0),
    "no gradient moved a weight": lambda: verify(m.Sound(lr=0), loader()),
    "more than one rank": lambda: verify(m.Sound(), loader(1)),
    "the same batches": lambda: verify(m.OnStream(shards=False)),
    "NaN": lambda: verify(m.Sound(m.Calls(torch.log)), loader(), strategy=LockstepStrategy(on_nonfinite="ignore")),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_module_that_keeps_the_promise_is_ok(case):
    verdict = SOUND[case]()
    assert verdict.ok and verdict and verdict.causes == [] and verdict.max_difference < 1e-6, verdict


@pytest.mark.parametrize("case", CAUSES)
def test_each_cause_is_named_and_no_other(case):
    run, causes = CAUSES[case]
    verdict = run()
    assert (verdict.ok, verdict.causes, verdict.unexplained) == (False, causes, False), verdict
    assert all(f"- {cause}: " in str(verdict) for cause in causes)


@pytest.mark.parametrize("reason", NOT_COMPARED)
def test_what_was_not_compared_is_not_ok(reason):
    verdict = NOT_COMPARED[reason]()
    assert not verdict.ok and verdict.causes == [] and math.isnan(verdict.max_difference)
    assert reason in " ".join(str(verdict).split())


def test_a_difference_of_another_kind_is_unexplained():
    verdict = verify(m.ScalesRate(), loader())
    assert (verdict.ok, verdict.causes, verdict.unexplained) == (False, [], True)
    assert "unexplained: They differ first in the learning rate" in str(verdict)


def test_the_difference_is_that_of_plain_fits():
    def plain(divisor):
        module = m.Summed(lr=0.01)
        optimizer = module.configure_optimizers()
        for ids in torch.arange(16).split(8):
            optimizer.zero_grad()
            (module.training_step(ids, 0) / divisor).backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(module.parameters()).detach()

    class Batches(L.LightningDataModule):
        """Its data set makes the batches, and its sampler needs a process group."""

        def train_dataloader(self):
            ids = torch.arange(16)
            return DataLoader(
                ids, batch_size=None, sampler=BatchSampler(DistributedSampler(ids, shuffle=False), 4, False)
            )

    verdict = verify(m.Summed(lr=0.01), datamodule=Batches(), steps=2)
    assert verdict.max_difference == pytest.approx((plain(1) - plain(2)).abs().max().item(), rel=1e-4)
    assert "modules.py" in str(verdict)


def test_it_leaves_everything_as_it_was_in_the_other_namespace(tmp_path, monkeypatch):
    class Writes(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, ids, index):
            self.logger.experiment.add_scalar("index", index)
            return self.layer(ids[:, None] / 9).square().mean()

        def on_train_end(self):
            Path("weights.pt").touch()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def state():
        tensors = [*module.parameters(), torch.get_rng_state(), data.generator.get_state()]
        attributes = set(vars(module)), data.collate_fn, module._trainer
        return (
            [each.tolist() for each in tensors],
            attributes,
            random.getstate(),
            str(np.random.get_state()),
            {**os.environ},
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name, value in {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "SLURM_NTASKS": "8"}.items():
        monkeypatch.setenv(name, value)
    module, data = Writes(), loader(shuffle=True, generator=torch.Generator(), num_workers=1)
    callbacks = [pytorch_lightning.callbacks.ModelCheckpoint("saved"), pytorch_lightning.callbacks.EarlyStopping("val")]
    before = state()
    verdict = verify(module, data, callbacks=callbacks, precision="bf16-mixed", deterministic=True)
    assert verdict.ok and "float32" in str(verdict)
    assert state() == before and not list(tmp_path.iterdir())


def test_an_error_on_one_rank_is_raised_with_its_traceback():
    class Fails(m.Sound):
        def training_step(self, ids, index):
            return self.errors(ids).mean() * (1 / (1 - self.global_rank))

    with pytest.raises(LockstepError, match=r"(?s)^ZeroDivisionError.*in training_step"):
        verify(Fails(), loader())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": nn.Linear(1, 1)}, "needs a LightningModule"),
        ({"steps": 0}, "steps=0"),
        ({"strategy": "ddp"}, "strategy='ddp'"),
        ({"split_batches": True}, "`split_batches`"),
        ({"num_nodes": 2}, "this machine alone"),
        ({"train_dataloaders": (ids for ids in [])}, "`train_dataloaders`"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        verify(**{"module": m.Sound(), "train_dataloaders": loader(), **arguments})
