"""`lightning.pytorch` and `pytorch_lightning`, one after the other in the same processes."""

import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.testing import assert_close

import lightning_lockstep
from lightning_lockstep import LockstepError
from lightning_lockstep import pytorch_lightning as stand_alone
from lightning_lockstep.adapters import namespaces
from tests.ranks import run_ranks, try_ranks
from tests.toys import features, loader, rank, weights

NAMESPACES = {
    "lightning": (lightning.pytorch, lightning_lockstep),
    "pytorch_lightning": (pytorch_lightning, stand_alone),
}
CLASSES = {"LockstepStrategy": (), "DataParallelStrategy": (), "ParameterServerStrategy": (["body"],)}


class Steps:
    signal_at = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.norm, self.head = nn.Linear(3, 4), nn.Identity(), nn.Linear(4, 1)
        self.error = torchmetrics.MeanMetric()
        self.double()

    def forward(self, x):
        return self.head(self.norm(self.body(x)).tanh()).squeeze(1)

    def errors(self, ids):
        return (self(features(ids)) - (ids % 5) / 4).square()

    def training_step(self, ids, index):
        if (rank(), self.global_step) == self.signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.errors(ids).mean()

    def validation_step(self, ids, index):
        self.error.update(self.errors(ids))
        self.log("error", self.error)
        self.log("mean_id", ids.double().mean(), batch_size=len(ids))

    def predict_step(self, ids, index):
        return self(features(ids))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class ManualSteps(Steps):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.errors(ids).mean())
        self.optimizers().step()


def module(name, steps=Steps):
    return type("Module", (steps, NAMESPACES[name][0].LightningModule), {})()


def trainer(name, strategy="auto", devices=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 2, "enable_checkpointing": "callbacks" in options, **quiet, **options}
    return NAMESPACES[name][0].Trainer(accelerator="cpu", strategy=strategy, devices=devices, **options)


def results(name, batch_size, strategy="auto", devices=1, steps=Steps, norm=None, **options):
    model, runner = module(name, steps), trainer(name, strategy, devices, **options)
    model.norm = norm or model.norm
    runner.fit(model, loader(14, batch_size, shuffle=True), loader(7, batch_size))
    logged = {key: float(value) for key, value in runner.callback_metrics.items()}
    return weights(model), logged, torch.cat(runner.predict(model, loader(7, batch_size)))


@pytest.mark.parametrize("steps", [Steps, ManualSteps])
def test_ranks_equal_one_process_in_one_namespace_after_the_other(steps):
    def work():
        order = ("pytorch_lightning", "lightning", "pytorch_lightning")
        return [results(name, 2, "lockstep", 3, steps) for name in order]

    for theirs in run_ranks(work, 3):
        assert_close(theirs, [results("pytorch_lightning", 6, steps=steps)] * 3, rtol=0, atol=1e-6)


def test_sync_batchnorm_and_the_users_combined_loader_are_recognised():
    def fit(batch_size, *strategy, **options):
        class Paired(Steps):
            def training_step(self, pair, index):
                return self.errors(pair[0]).mean() + self.errors(pair[1] + 1).mean()

        model = module("pytorch_lightning", Paired)
        model.norm = nn.BatchNorm1d(4).double()
        data = pytorch_lightning.utilities.CombinedLoader([loader(8, batch_size), loader(16, batch_size)], "min_size")
        trainer("pytorch_lightning", *strategy, **options).fit(model, data)
        return model.norm.running_var, model.head.weight.detach()

    for theirs in run_ranks(lambda: fit(2, "lockstep", 2, sync_batchnorm=True)):
        assert_close(theirs, fit(4))


@pytest.mark.parametrize("strategy", ["lockstep_dp", "lockstep_dp_output"])
def test_data_parallel_equals_one_device(strategy):
    assert_close(results("pytorch_lightning", 5, strategy, 3), results("pytorch_lightning", 5), rtol=0, atol=1e-6)


def test_a_parameter_server_equals_one_process():
    served = results("pytorch_lightning", 5, stand_alone.ParameterServerStrategy(["body"]))
    assert_close(served, results("pytorch_lightning", 5), rtol=0, atol=1e-6)


def test_a_run_that_a_signal_stopped_resumes_in_the_other_namespace(tmp_path):
    def stopped():
        model = module("pytorch_lightning")
        model.signal_at = (1, 1)
        saver = pytorch_lightning.callbacks.OnExceptionCheckpoint(tmp_path)
        runner = trainer("pytorch_lightning", "lockstep", 2, callbacks=[saver], default_root_dir=tmp_path)
        runner.fit(model, loader(14, 2, shuffle=True), loader(7, 2))

    def resumed():
        model, path = module("lightning"), tmp_path / "on_exception.ckpt"
        trainer("lightning", "lockstep", 2).fit(model, loader(14, 2, shuffle=True), loader(7, 2), ckpt_path=path)
        return weights(model)

    outcomes = try_ranks(stopped)
    assert all("SIGTERMException" in outcome.error for outcome in outcomes), outcomes
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 2
    assert_close(run_ranks(resumed), [results("lightning", 4)[0]] * 2)


@pytest.mark.interpreters
def test_ranks_that_are_started_for_the_call():
    strategy = stand_alone.LockstepStrategy(start_method="spawn")
    assert_close(results("pytorch_lightning", 2, strategy, 2), results("pytorch_lightning", 4), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(("name", "other"), [tuple(NAMESPACES), tuple(NAMESPACES)[::-1]])
def test_a_class_of_the_other_namespace_names_the_right_import(kind, name, other):
    with pytest.raises(ValueError, match=f"from {NAMESPACES[name][1].__name__} import {kind}"):
        trainer(name, getattr(NAMESPACES[other][1], kind)(*CLASSES[kind]))


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("version", ["2.4.0", "2.7.0"])
@pytest.mark.parametrize(("name", "other"), [tuple(NAMESPACES), tuple(NAMESPACES)[::-1]])
def test_an_unsupported_version_is_refused_in_its_namespace_only(monkeypatch, kind, version, name, other):
    monkeypatch.setattr(sys.modules[name], "__version__", version)
    with pytest.raises(LockstepError, match=f"not tested with {name.replace('_', '-')} {version}"):
        getattr(NAMESPACES[name][1], kind)(*CLASSES[kind])
    getattr(NAMESPACES[other][1], kind)(*CLASSES[kind])


def test_the_package_declares_the_versions_that_it_accepts():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"lightning{namespaces.SUPPORTED}" in project["dependencies"]


@pytest.mark.interpreters
def test_the_import_hooks_nothing_and_needs_no_pytorch_lightning():
    program = """
import sys, lightning
sys.modules["pytorch_lightning"] = None
finders = list(sys.meta_path)
import lightning_lockstep
assert not [finder for finder in sys.meta_path if finder not in finders and "lockstep" in type(finder).__module__]
print(lightning.Trainer(accelerator="cpu", strategy="lockstep").strategy.strategy_name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=150).strip() == "lockstep"
