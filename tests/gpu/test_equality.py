"""Ranks on GPUs end where one process does."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_lockstep import gather
from tests.gpu.hardware import Hardware
from tests.gpu.models import Branching, ByTokens, Converted, Logged, Normalised, Penalised, Unsynced, WithAdam, state_of
from tests.toys import ONE_PARAMETER_A_BUCKET, assert_all_equal, loader, rank

pytestmark = pytest.mark.timeout(360)  # one job runs many fits

SIZE = 3


class Fused(WithAdam):
    fused = True


class Manual(Logged):
    def build(self):
        self.automatic_optimization = False

    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(ids, index))
        self.optimizers().step()


class KeepsItsGradients(Logged):
    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)


class Contrastive(Logged):
    def training_step(self, ids, index):
        hidden = self.hidden(ids)
        everyone = self.all_gather(hidden, sync_grads=True).view(-1, 4)
        return self.head(hidden - everyone.square().mean(0)).square().mean()


class Gathered(Branching):
    def loss(self, ids):
        hidden, everyone = gather((self.hidden(ids), ids))
        return self.head(hidden.cumsum(0) * everyone.sin()[:, None].double()).square().mean()

    def training_step(self, ids, index):
        self.seen.append(ids)
        return super().training_step(ids, index)

    def on_train_epoch_end(self):
        ids, self.seen = torch.cat(gather(self.seen)), []
        assert ids.device == self.device
        self.log("order", ids.cumsum(0).sum().double(), reduce_fx="max")


class TwoViews(Normalised):
    def loss(self, ids):
        return super().loss(ids) + super().loss(ids + 100)


class MovesOnOneRank(WithAdam):
    def on_train_batch_end(self, outputs, ids, index):
        if self.global_rank == 0:
            self.body.weight.data = self.body.weight.data.clone()


def bf16(device_type):
    return {"plugins": [MixedPrecision("bf16-mixed", device_type)]}


def fp16(device_type):
    # At the scaler's usual first scale, a rank's fp16 gradient could overflow in a step where one process's does not.
    return {"plugins": [MixedPrecision("16-mixed", device_type, torch.amp.GradScaler(device_type, init_scale=256))]}


@dataclass
class Scenario:
    """`left_over` is the number of samples in an epoch's last step. With 1, all ranks but the first stand in."""

    build: Callable
    strategy: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    precision: Callable = lambda device_type: {}
    left_over: int = 1
    tolerance: float = 1e-9


SYNCED = {"sync_batchnorm": True}
SCENARIOS = {
    "stand-ins": Scenario(Logged),
    "a ragged batch": Scenario(Logged, ONE_PARAMETER_A_BUCKET, left_over=-1),
    "fp32": Scenario(lambda: Logged().float(), tolerance=1e-5),
    "bf16": Scenario(lambda: Logged().float(), precision=bf16, tolerance=3e-2),
    "fp16": Scenario(lambda: Logged().float(), precision=fp16, tolerance=5e-3),
    "tensors as weights": Scenario(ByTokens, left_over=2),
    "accumulation": Scenario(Logged, options={"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
    "gradients kept": Scenario(KeepsItsGradients, ONE_PARAMETER_A_BUCKET),
    "manual": Scenario(Manual),
    "a communication hook": Scenario(Logged, {"ddp_comm_hook": allreduce_hook}),
    "gather": Scenario(Gathered, ONE_PARAMETER_A_BUCKET, SYNCED),
    "an all_gather": Scenario(Contrastive, ONE_PARAMETER_A_BUCKET, left_over=0),
    "fused": Scenario(Fused, tolerance=1e-7),
    "sharded": Scenario(WithAdam, {"shard_optimizer": True}),
    "sharded, with a weight that moves": Scenario(MovesOnOneRank, {"shard_optimizer": True}),
    "sync BatchNorm": Scenario(Normalised, ONE_PARAMETER_A_BUCKET, SYNCED),
    "sync BatchNorm used twice": Scenario(TwoViews, ONE_PARAMETER_A_BUCKET, SYNCED, left_over=-1),
    "sync BatchNorm and a branch": Scenario(Branching, ONE_PARAMETER_A_BUCKET, SYNCED),
    "sync BatchNorm under a penalty": Scenario(Penalised, ONE_PARAMETER_A_BUCKET, SYNCED),
    "running statistics": Scenario(Unsynced, left_over=2),
    "the user's SyncBatchNorm": Scenario(Converted, ONE_PARAMETER_A_BUCKET),
}


def outcome(trainer, model, *loaders, **how):
    trainer.fit(model, *loaders, **how)
    return state_of(model), {name: value.item() for name, value in trainer.callback_metrics.items()}


def as_plain_layers(model):
    """Torch's SyncBatchNorm would talk to the other ranks even from a Trainer with one device."""
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = nn.BatchNorm1d
    return model


def compare(hardware, scenario):
    count, options = 4 * hardware.size + scenario.left_over, {"max_epochs": 2, **scenario.options}
    on_ranks = hardware.trainer(scenario.strategy, **options, **scenario.precision(hardware.device_type))
    found = outcome(on_ranks, scenario.build(), loader(count, 2), loader(5, 1))
    if rank():
        return found, None
    options.pop("sync_batchnorm", None)
    alone = hardware.lone_trainer(**options, **({} if hardware.is_simulated else scenario.precision("cuda")))
    loaders = loader(count, 2 * hardware.size), loader(5, hardware.size)
    return found, outcome(alone, as_plain_layers(scenario.build()), *loaders)


def assert_as_one_process(by_rank, tolerance):
    state, logged = by_rank[0][1]
    assert_all_equal([found[0] for found, _ in by_rank], state, tolerance)
    assert [found[1] for found, _ in by_rank] == [pytest.approx(logged, abs=max(tolerance, 1e-6))] * len(by_rank)


@pytest.fixture(scope="module")
def results(hardware):
    """One job runs them all, since CUDA and NCCL take seconds to start. A failure ends it, and those that follow."""

    def work():
        found = {}
        try:
            for name, scenario in SCENARIOS.items():
                found[name] = compare(hardware, scenario)
        except Exception:
            return {**dict.fromkeys(SCENARIOS, f"In {name!r}: {traceback.format_exc()}"), **found}
        return found

    return hardware.run(work, timeout_s=340)


@pytest.mark.parametrize("name", SCENARIOS)
def test_weights_buffers_and_logs(results, name):
    by_rank = [found[name] for found in results]
    assert not any(isinstance(found, str) for found in by_rank), "\n".join(map(str, by_rank))
    assert_as_one_process(by_rank, SCENARIOS[name].tolerance)


class WithDropout(WithAdam):
    def hidden(self, ids):
        return nn.functional.dropout(super().hidden(ids), 0.25)


def test_a_resumed_run_ends_where_the_unbroken_one_does(hardware, tmp_path):
    def work():
        states = []
        for sharded in (False, True):
            saver = ModelCheckpoint(tmp_path / str(sharded), "{step}", every_n_train_steps=2, save_top_k=-1)
            for path in (None, tmp_path / str(sharded) / "step=2.ckpt"):
                torch.manual_seed(0 if path is None else 1)
                saving = {"callbacks": [saver], "enable_checkpointing": True} if path is None else {}
                trainer = hardware.trainer({"shard_optimizer": sharded}, max_epochs=2, **saving)
                data = loader(6 * hardware.size - 1, shuffle=True)
                states.append(outcome(trainer, WithDropout(), data, ckpt_path=path)[0])
        return states

    by_rank = hardware.run(work)
    for index in range(4):
        assert_all_equal([states[index] for states in by_rank], by_rank[0][0], 1e-12)


def test_a_sharded_update_with_a_rate_that_differs_by_rank_is_refused(hardware):
    class Model(WithAdam):
        def on_train_batch_start(self, ids, index):
            if index == 2:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 + self.global_rank

    outcomes = hardware.attempt(lambda: hardware.trainer({"shard_optimizer": True}).fit(Model(), loader(64)))
    assert all("rank 0 and rank 1 have different optimizer settings" in outcome.error for outcome in outcomes)


def test_sync_batch_norm_refuses_a_single_value_as_one_process_does(hardware):
    class Model(Logged):
        def build(self):
            self.body = nn.Sequential(self.body, nn.BatchNorm1d(4))
            self.body.weight = self.body[0].weight

    outcomes = hardware.attempt(lambda: hardware.trainer(**SYNCED).fit(Model(), loader(2 * hardware.size + 1)))
    assert all("more than 1 value per channel" in outcome.error for outcome in outcomes)


@pytest.mark.gpu
def test_gloo_on_cuda():
    hardware, scenario = Hardware.cuda(), Scenario(Normalised, {"process_group_backend": "gloo"}, SYNCED)
    assert_as_one_process(hardware.run(lambda: compare(hardware, scenario)), scenario.tolerance)
