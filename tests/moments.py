"""Stopping a fit at any of its hooks, by a checkpoint or by a signal."""

import signal
from contextlib import suppress

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.toys import rank

# Every rank runs these, and one process runs as many of them.
BETWEEN_STEPS = (
    *("on_fit_start", "on_sanity_check_end", "on_train_start", "on_train_epoch_start", "on_train_batch_start"),
    *("on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end"),
)
ALL_HOOKS = ("setup", "on_sanity_check_start", "on_before_optimizer_step", *BETWEEN_STEPS)


class Moments(Callback):
    """Lists the calls of `hooks` in `names`, and calls `act(trainer, number)` in each."""

    def __init__(self, hooks, act=lambda trainer, number: None):
        self.names = []
        for name in hooks:

            def hook(trainer, *args, name=name, **kwargs):
                self.names.append(name)
                act(trainer, len(self.names) - 1)

            if name == "on_train_epoch_end":  # a signal waits for such a hook, unless it is Lightning's own
                hook.__module__ = Callback.__module__
            setattr(self, name, hook)


def saving(folder, only=None):
    """Saves `<number>.ckpt` at each moment between steps, or at one."""

    def save(trainer, number):
        if only in (None, number):
            trainer.save_checkpoint(folder / f"{number}.ckpt")

    return Moments(BETWEEN_STEPS, save)


def saving_at(hook, call, path):
    """Saves in that call of one hook, which counts from 0."""
    return Moments([hook], lambda trainer, number: number == call and trainer.save_checkpoint(path))


def terminate(fit, folder, moment, victim, path=None):
    """All ranks call `fit(path, callbacks)`, and `victim` gets a SIGTERM at that moment. Returns the checkpoint."""

    def send(trainer, number):
        if number == moment and rank() == victim:
            signal.raise_signal(signal.SIGTERM)

    with suppress(SystemExit):
        fit(path, [Moments(ALL_HOOKS, send), OnExceptionCheckpoint(folder)])
        raise AssertionError(f"the fit ignored a SIGTERM at moment {moment}")
    return folder / "on_exception.ckpt"
