"""Checkpoints from each kind of place in an epoch, whose point older formats tell only by Lightning's counters.

Run `python tests/released/points.py FOLDER` with a release's package on the path to record its files.
"""

import sys
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_lockstep  # noqa: F401

# Each hook, and which of its calls saves. An epoch has four batches, and a validation after every second.
PLACES = {
    "on_train_epoch_start": 1,
    "on_train_batch_start": 3,
    "on_train_batch_end": 1,
    "on_validation_end": 0,
    "on_train_epoch_end": 0,
}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def training_step(self, ids):
        return (self.weight * ids / 9 - 2).square().mean()

    def validation_step(self, ids):
        self.log("worse", 1.0 + self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "worse"}}


def fit(callbacks=None, ckpt_path=None):
    """All ranks call this. Returns the weight, and the steps as the Trainer and the loggers count them."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_epochs": 3, "val_check_interval": 2, "num_sanity_val_steps": 0, "callbacks": callbacks, **quiet}
    trainer = L.Trainer(strategy="lockstep", accelerator="cpu", devices=2, **options)
    trainer.fit(model := Model(), DataLoader(torch.arange(16), 2), DataLoader(torch.arange(4), 2), ckpt_path=ckpt_path)
    return model.weight.item(), trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped


def saver(folder, hook):
    callback, calls = L.Callback(), []

    def save(trainer, *_):
        if len(calls) == PLACES[hook]:
            trainer.save_checkpoint(folder / f"{hook}.ckpt")
        calls.append(hook)

    setattr(callback, hook, save)
    return callback


if __name__ == "__main__":
    fit([saver(Path(sys.argv[1]), hook) for hook in PLACES])
