"""What the DataParallel tests share."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.trainer.data_parallel import adapt_replica
from lightning_lockstep.data_parallel.batch_dims import Choices
from lightning_lockstep.data_parallel.busy import BusyMeter
from lightning_lockstep.data_parallel.call import ReplicaRunner
from lightning_lockstep.data_parallel.proof import Proof
from lightning_lockstep.data_parallel.splitter import Splitter
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.clock import StepClock


def splitter_for(model, devices=2, output=None, parallelize=None, syncs=False, **choices):
    devices = [torch.device("cpu")] * devices if isinstance(devices, int) else devices
    adapt = partial(adapt_replica, namespace_of(L.LightningModule()))
    meter = BusyMeter(devices, output or 0, enabled=False)
    runner = ReplicaRunner(devices, output, meter, StepClock(devices[0]), Notices(), adapt, syncs_batch_norm=syncs)
    return Splitter(model, runner, Choices(**choices), parallelize)


@contextmanager
def splitting(model, devices=2, batch=None, **options):
    """Calls to `model` inside this block are split, as inside a step."""
    splitter = splitter_for(model, devices, **options)
    try:
        with splitter.step("a step", batch):
            yield
    finally:
        splitter.close()


def unproven():
    """Calls are split with no trial, as when `forward` has changed its ways since the proof."""
    return mock.patch.object(Proof, "objection", return_value=None)


def assert_as_one_device(model, *args, devices=3, options=None, **kwargs):
    """A split call gives the outputs and gradients of a plain one."""
    model.zero_grad()
    plain = copy.deepcopy(model)
    expected = plain(*args, **kwargs)
    with splitting(model, devices, **(options or {})):
        found = model(*args, **kwargs)
    torch.testing.assert_close(found, expected)
    for output in (found, expected):
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


class Calls(nn.Module):
    """A module with a parameter, whose forward is the given function of the module and the arguments."""

    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(1.0, 4.0))
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Contrastive(L.LightningModule):
    """Its loss needs the whole batch, and one of its layers is never used."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
            self.unused = nn.Linear(2, 2)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.encoder(x) + torch.ones(3, device=self.device)

    def loss(self, batch):
        code = self(batch[0]) + self.encoder(batch[0].flip(1))
        targets = torch.arange(len(code), device=self.device)
        return nn.functional.cross_entropy(code @ code.T * self.temperature, targets)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


def loader(samples=23, batch_size=7, **options):
    data = torch.randn(samples, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(data), batch_size=batch_size, **options)


def trainer(strategy="auto", devices=1, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    defaults = {"accelerator": "cpu", "max_epochs": 2, **quiet}
    return L.Trainer(strategy=strategy, devices=devices, **{**defaults, **options})


def fitted(model, *args, **options):
    torch.manual_seed(3)
    trainer(*args, **options).fit(model, loader(shuffle=True), loader())
    return model.state_dict()
