"""The job of one round. It trains until its fault stops it, so ending by itself is a failure."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from lightning_lockstep import LockstepStrategy
from tests.chaos.plans import INNER_FAULTS, Plan

START_METHODS = {"external": "auto", "fork": "fork", "fresh": "spawn", "script": "popen"}


class Model(L.LightningModule):
    def __init__(self, plan, folder):
        super().__init__()
        self.plan, self.folder = plan, folder
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
        self.struck = False
        self.loss_factor = 1.0

    def training_step(self, batch, index):
        return self.net(batch).square().mean() * self.loss_factor

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_batch_start(self, *_):
        if self.global_step == 0:
            self.note("ready", pid=os.getpid(), workers=[child.pid for child in _workers()])
        self.maybe_strike("on_train_batch_start")

    def on_before_backward(self, *_):
        self.maybe_strike("on_before_backward")

    def on_before_optimizer_step(self, *_):
        self.maybe_strike("on_before_optimizer_step")

    def on_train_batch_end(self, *_):
        self.maybe_strike("on_train_batch_end")

    def on_save_checkpoint(self, checkpoint):
        if self.struck and self.plan.fault == "kill_in_save":
            checkpoint["trap"] = _KillsWhenPickled()

    def maybe_strike(self, hook):
        plan = self.plan
        due = (hook, self.global_rank) == (plan.hook, plan.rank) and self.global_step >= plan.step
        if due and plan.fault in INNER_FAULTS and not self.struck:
            self.struck = True
            self.note("fault", time=time.time())
            self.strike(plan.fault)

    def strike(self, fault):
        if fault == "exception":
            raise ValueError("injected")
        if fault == "crash":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        elif fault == "early_exit":
            sys.exit(0)
        elif fault == "lone_save":
            self.trainer.save_checkpoint(self.folder / "lone.ckpt")
        elif fault == "lone_collective":
            torch.distributed.all_reduce(torch.ones(1))
        elif fault == "full_disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))  # half a checkpoint
        elif fault == "nan":
            self.loss_factor = float("nan")
        elif fault == "drift":
            self.net[0].weight.data.add_(1)
        elif fault == "should_stop":
            self.trainer.should_stop = True

    def note(self, subject, **values):
        draft = self.folder / f"draft{self.global_rank}"
        draft.write_text(json.dumps(values))
        draft.replace(self.folder / f"{subject}{self.global_rank}.json")


class LastStep(L.Callback):
    def on_train_end(self, trainer, model):
        model.note("end", step=trainer.global_step)

    def on_exception(self, trainer, model, exception):
        model.note("end", step=trainer.global_step)


class _KillsWhenPickled:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def _workers():
    return [child for child in multiprocessing.active_children() if child.daemon]


def main(plan, folder):
    rolling = ModelCheckpoint(folder, "rolling", every_n_train_steps=4, enable_version_counter=False)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=plan.size,
        strategy=LockstepStrategy(start_method=START_METHODS[plan.start], transport=plan.transport),
        callbacks=[LastStep(), OnExceptionCheckpoint(folder), rolling],
        max_epochs=-1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=folder,
    )
    data = torch.randn(47, 8, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(data, batch_size=4, num_workers=plan.workers, persistent_workers=bool(plan.workers))
    trainer.fit(Model(plan, folder), loader, DataLoader(data[:11], batch_size=2))


if __name__ == "__main__":
    main(Plan(**json.loads(sys.argv[1])), Path(sys.argv[2]))
