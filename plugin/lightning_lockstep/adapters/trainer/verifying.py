"""What `verify` needs of Lightning's internals. It runs in processes of its own, so nothing here is undone."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import lightning.pytorch as pl

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader, Fetched


def silent_logger(module: pl.LightningModule) -> Any:
    """It writes nothing, and a module can still call `self.logger.experiment`."""
    return import_module(f"{namespace_of(module).pl.__name__}.loggers.logger").DummyLogger()


def watch_steps(trainer: pl.Trainer, note: Callable[[list[Any], Fetched], None]) -> None:
    """On a rank, before an epoch: `note` gets the training loaders, and their items of each step that is run."""
    reader = trainer.fit_loop._combined_loader
    assert isinstance(reader, CombinedReader)

    def take() -> Fetched:
        step = CombinedReader.take(reader)
        note(reader.flattened, step)
        return step

    Patches().set(reader, "take", take)


def as_step_gets_it(trainer: pl.Trainer, batches: list[Any]) -> Any:
    """Take one batch of each training loader through the hooks that lead to `training_step`."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    batch = trainer.precision_plugin.convert_input(combined._spec.unflatten(batches))
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
