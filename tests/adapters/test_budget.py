"""What a step costs on a network: one collective for each bucket, and two more."""

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import RecordChannel
from tests.adapters.test_results import Recorder
from tests.adapters.test_steps import Gan, Tokens
from tests.launch.test_clusters import move_to_node, nodes  # noqa: F401
from tests.ranks import run_ranks
from tests.toys import LIGHTNING, Stream, Toy, collectives_so_far, features, loader, rank, trainer, world_size

STEPS = 7


class Ordinary(Toy):
    """In float32, with buffers, and with all kinds of logged values from the step and from hooks."""

    def __init__(self):
        super().__init__()
        self.float()

    def build(self):
        self.norm, self.area = nn.BatchNorm1d(4), torchmetrics.classification.BinaryAUROC()
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(3)

    def hidden(self, ids):
        return self.norm(self.body(features(ids).float()))

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.accuracy(ids % 3, ids // 2 % 3)
        self.area((ids % 7 / 7).float(), ids % 2)
        self.log_dict({"loss": loss, "accuracy": self.accuracy, "area": self.area}, on_step=True, on_epoch=True)
        self.log_dict({f"a long name, number {number}": float(number) for number in range(40)}, sync_dist=True)
        self.log("largest", ids.max().float(), reduce_fx="max")
        return loss

    def on_before_zero_grad(self, optimizer):
        self.log("early", float(self.global_rank))

    def on_train_batch_end(self, outputs, ids, index):
        self.log("late", ids.float().mean())

    def validation_step(self, ids, index):
        self.log("val", self.loss(ids), on_step=True)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}


def costs(kind, data, step="training_step", strategy=None, **options):
    """The collectives from each step to the next, after the first three."""
    counts = []

    def counting(self, *args):
        counts.append(collectives_so_far())
        return getattr(kind, step)(self, *args)

    model = type("Counting", (kind,), {step: lambda self, ids, index: counting(self, ids, index)})()
    run = trainer(strategy or {"transport": "distributed"}, **options)
    run.fit(model, data) if step == "training_step" else run.validate(model, data, verbose=False)
    return set(torch.tensor(counts[3:]).diff().tolist())


def samples():
    return 2 * world_size() * STEPS


@pytest.mark.parametrize("size", [2, 3, 4])
def test_three_collectives_with_logs_metrics_buffers_and_hooks(size, tmp_path):
    def work():
        callbacks = [ModelCheckpoint(tmp_path, monitor="loss")]
        options = {"logger": Recorder(), "log_every_n_steps": 1, "enable_checkpointing": True, "callbacks": callbacks}
        return costs(Ordinary, loader(samples()), **options)

    assert run_ranks(work, size) == [{3}] * size


def test_three_collectives_with_any_kind_of_loader():
    def work():
        kinds = [
            loader(samples(), collate_fn=torch.stack),
            loader(samples(), sampler=DistributedSampler(range(samples()), 2, rank())),
            DataLoader(
                torch.arange(40), batch_sampler=[range(n, n + 2 + n % 2 + n // 2 % 2) for n in range(2 * STEPS)]
            ),
            DataLoader(Stream([2 * STEPS] * 2), batch_size=2),
            DataLoader(list(torch.arange(samples()).split(2)), batch_size=None),
        ]
        return [costs(Toy, data) for data in kinds]

    assert run_ranks(work) == [[{3}] * 5] * 2


@pytest.mark.skipif(LIGHTNING < (2, 6), reason="validation by the clock came with Lightning 2.6")
def test_validation_by_the_clock_costs_nothing():
    assert run_ranks(lambda: costs(Toy, loader(samples()), val_check_interval="00:01:00:00")) == [{3}] * 2


class MayEndEpoch(Toy):
    def on_train_batch_start(self, ids, index):
        pass


def test_what_other_kinds_of_step_cost():
    def work():
        return {
            "a hook that may return -1": costs(MayEndEpoch, loader(samples())),
            "by weight": costs(Tokens, loader(samples())),
            "validation": costs(Ordinary, loader(samples()), "validation_step"),
            "accumulation": costs(Toy, loader(samples()), accumulate_grad_batches=2),
            "two manual backwards": costs(Gan, loader(samples())),
        }

    expected = {"a hook that may return -1": {4}, "by weight": {3}, "validation": {1}, "accumulation": {2, 3}}
    assert run_ranks(work) == [{**expected, "two manual backwards": {8}}] * 2


def test_three_collectives_between_machines_that_have_several_ranks_each(nodes):  # noqa: F811
    def work():
        move_to_node(nodes, 2)
        return costs(Ordinary, loader(8 * STEPS), strategy={"transport": "auto"}, devices=2, num_nodes=2)

    assert run_ranks(work, 4) == [{3}, {2}] * 2  # only a machine's first rank sends gradients


class Summable(Ordinary):
    """Without the maximum and the list state, of which each rank must send its own."""

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.accuracy(ids % 3, ids // 2 % 3)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=True, on_epoch=True)
        return loss


def test_collectives_and_the_bytes_of_records_are_the_same_at_2_4_and_8_ranks():
    def work():
        sizes, pack = {}, RecordChannel.pack

        def measuring(self, phase, *rest):
            sizes[phase] = (vector := pack(self, phase, *rest)).nbytes
            return vector

        RecordChannel.pack = measuring
        found = []
        for data in (loader(samples()), DataLoader(Stream([2 * STEPS] * world_size()), batch_size=2)):
            found.append((costs(Summable, data), sizes[Phase.TOTALS], sizes[Phase.BACKWARD], sizes[Phase.TRAINING_END]))
        return found

    at_2, at_4, at_8 = (run_ranks(work, size)[-1] for size in (2, 4, 8))
    assert at_2 == at_4 == at_8
    assert at_8 == [({3}, 784, 144, 216), ({3}, 784, 144, 240)]
