"""Small fits with all kinds of state, which can be stopped at any call of any hook."""

import json
import os
import signal
from collections import Counter
from dataclasses import dataclass

import lightning as L
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import Logger
from torch import nn

from tests import toys

CALLBACK_HOOKS = (
    *("on_fit_start", "on_sanity_check_end", "on_train_start", "on_train_epoch_start", "on_train_batch_start"),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("on_train_batch_end", "on_validation_start", "on_validation_epoch_start", "on_validation_batch_start"),
    *("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"),
)
RECIPES = ("accumulation", "manual", "stochastic averaging", "fine-tuning")


@dataclass(frozen=True)
class Stop:
    """At this call of the hook, which counts from 0. All ranks save a checkpoint, but only one is struck."""

    way: str
    hook: str
    call: int
    rank: int = 0


class Record(Logger):
    """Rank 0 writes down at once what it logs and what its hooks do, since it may be killed."""

    name = version = "record"

    def __init__(self, path):
        super().__init__()
        self.path = path

    def note(self, kind, key, value):
        if toys.rank() == 0:
            with open(self.path, "a") as file:
                print(json.dumps([kind, key, value]), file=file)

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.note("logged", f"{name} at {step}", value)

    def read(self):
        return list(map(json.loads, self.path.read_text().splitlines())) if self.path.exists() else []


class Stopper(L.Callback):
    def __init__(self, stops, folder):
        self.stops, self.folder, self.calls = stops, folder, Counter()
        for name in CALLBACK_HOOKS:
            setattr(self, name, lambda trainer, *_, name=name, **__: self.reach(name, trainer))

    def reach(self, hook, trainer, before=True, after=True):
        """A hook that saves counts as done and one that fails does not, so each comes at its end of the hook."""
        call = self.calls[hook]
        self.calls[hook] += after
        for stop in (stop for stop in self.stops if (stop.hook, stop.call) == (hook, call)):
            if stop.way == "checkpoint" and after:
                trainer.save_checkpoint(self.folder / f"{hook} {call}.ckpt")
            elif stop.way == "exception" and before and stop.rank == trainer.global_rank:
                raise OSError("a file could not be read")
            elif stop.way in ("SIGTERM", "kill") and before and stop.rank == trainer.global_rank:
                os.kill(os.getpid(), signal.SIGTERM if stop.way == "SIGTERM" else signal.SIGKILL)


def stoppable(hook):
    def method(self, *args, **kwargs):
        self.trainer.stopper.reach(name, self.trainer, after=False)
        result = hook(self, *args, **kwargs)
        self.trainer.stopper.reach(name, self.trainer, before=False)
        return result

    name = f"the module's {hook.__name__}"
    method.__wrapped__ = hook
    return method


class Model(toys.Toy):
    """Each hook changes something that the end result depends on."""

    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.automatic_optimization = recipe, recipe != "manual"

    def build(self):
        self.norm, self.teacher = nn.BatchNorm1d(4), nn.Linear(4, 1).requires_grad_(False)
        self.register_buffer("epochs_begun", torch.zeros(()))
        self.by_hand, self.logged, self.validated = (torchmetrics.SumMetric() for _ in range(3))
        self.listed, self.best = torchmetrics.CatMetric(), torchmetrics.MinMetric()

    def hidden(self, ids):
        return self.norm(super().hidden(ids))

    @stoppable
    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.pull = 0.1 * (1 + self.current_epoch)

    @stoppable
    def training_step(self, ids, index):
        self.logger.note("samples", f"{self.current_epoch}.{index}", ids.tolist())
        hidden = self.hidden(ids)
        output = self.head(hidden).squeeze(1)
        loss = (output - ids % 5 / 4).square().mean() + self.pull * (
            output - self.teacher(hidden).squeeze(1)
        ).square().mean()
        for metric in (self.by_hand, self.logged, self.listed):
            metric.update(ids.double())
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("metric logged", self.logged, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss / 3)
            if self.trainer.fit_loop.total_batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
                self.lr_schedulers()[0].step()
        return {"loss": loss if self.automatic_optimization else loss.detach(), "rate": 0.1 + index / 20}

    @stoppable
    def on_train_batch_end(self, outputs, ids, index):
        rate = outputs.get("rate", 0.1 + index / 20)
        self.teacher.weight.lerp_(self.head.weight.detach(), rate * len(ids) / 3)

    @stoppable
    def validation_step(self, ids, index):
        self.validated.update(self.errors(ids).sum())
        self.log("metric validated", self.validated)
        self.log("val", self.loss(ids) + self.global_step % 3)

    @stoppable
    def on_validation_end(self):
        self.teacher.bias.mul_(1 if self.trainer.sanity_checking else 0.9)

    @stoppable
    def on_train_epoch_end(self):
        values = {"metric by hand": self.by_hand.compute(), "metric listed": self.listed.compute().square().sum()}
        self.best.update(self.trainer.callback_metrics["loss_epoch"])
        self.log_dict({**values, "best": self.best.compute()})
        self.by_hand.reset()
        self.listed.reset()
        self.teacher.bias.add_(0.1)

    @stoppable
    def on_train_end(self):
        self.teacher.bias.add_(1)

    @stoppable
    def lr_scheduler_step(self, scheduler, metric):
        super().lr_scheduler_step(scheduler, metric)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.05)
        schedulers = torch.optim.lr_scheduler
        if self.recipe == "stochastic averaging":
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.7)]
        if self.recipe == "manual":
            return [optimizer], [schedulers.ExponentialLR(optimizer, 0.9), schedulers.ExponentialLR(optimizer, 1)]
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.8, threshold=0.99)
        by_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"}
        return [optimizer], [by_step, {"scheduler": plateau, "monitor": "val"}][
            : 1 if self.recipe == "fine-tuning" else 2
        ]


class Thawing(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.body, module.norm], train_bn=False)

    def load_state_dict(self, state):
        if state["internal_optimizer_metadata"]:  # Lightning 2.5 fails on a state from before the first epoch.
            super().load_state_dict(state)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable([module.body, module.norm])
            optimizer.param_groups[0]["lr"] /= 2
            optimizer.add_param_group({"params": [*module.body.parameters(), *module.norm.parameters()], "lr": 0.01})


def _averaging():
    if not hasattr(stock, "WeightAveraging"):  # It came with Lightning 2.6.
        return []
    return [stock.WeightAveraging(use_buffers=False, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))]


def _options(recipe):
    if recipe == "accumulation":
        return {"accumulate_grad_batches": 3, "val_check_interval": 2, "max_epochs": 2}, _averaging()
    if recipe == "manual":
        return {"max_epochs": 2}, _averaging()
    if recipe == "stochastic averaging":
        averaging = stock.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=3)
        return {"accumulate_grad_batches": 2, "max_epochs": 3}, [averaging]
    return {"val_check_interval": 3, "max_epochs": 3}, [Thawing(), stock.GradientAccumulationScheduler({1: 2})]


def fit(recipe, folder, name, stops=(), ckpt_path=None, callbacks=(), stops_first=False, **strategy):
    """All ranks call this. Returns the model's state, and how often each hook was called. The record is `name`."""
    L.seed_everything(0 if ckpt_path is None else 1, verbose=False)
    options, its_callbacks = _options(recipe)
    stopper = Stopper(stops, folder)
    trainer = toys.trainer(
        {"unused_parameters": "ignore", **strategy},
        devices=2,
        callbacks=[*([stopper, *its_callbacks] if stops_first else [*its_callbacks, stopper]), *callbacks],
        enable_checkpointing=bool(callbacks),
        logger=Record(folder / name),
        log_every_n_steps=1,
        num_sanity_val_steps=1,
        **options,
    )
    trainer.stopper = stopper
    trainer.fit(model := Model(recipe), toys.loader(28, 3, shuffle=True), toys.loader(8, 2), ckpt_path=ckpt_path)
    return model.state_dict(), stopper.calls
