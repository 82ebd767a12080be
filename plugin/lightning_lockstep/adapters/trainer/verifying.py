"""What `verify` needs of Lightning's internals. It runs in processes of its own, so nothing here is undone."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader, Fetched
from lightning_lockstep.data.readers import Item, Reader


class NextStep(NamedTuple):
    """The loaders of a step, and what they gave. `loader` is its number if the loop reads several one by one."""

    readers: list[Reader]
    items: list[Item | None]
    loader: int | None


class LoggedValue(NamedTuple):
    name: str
    loader: int | None
    value: float


def silent_logger(module: pl.LightningModule) -> Any:
    """It writes nothing, and a module can still call `self.logger.experiment`."""
    return import_module(f"{namespace_of(module).pl.__name__}.loggers.logger").DummyLogger()


def watch_steps(trainer: pl.Trainer, before: Callable[[NextStep], None], after: Callable[[NextStep], None]) -> None:
    """On a rank, at the start of a training or validation pass: see each step before and after it is padded."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.validating else trainer.fit_loop
    combined = loop._combined_loader
    assert isinstance(combined, CombinedReader)

    def take() -> Fetched:
        readers, items = combined._fetched[0]
        is_one_of_several = len(readers) < len(combined.readers)
        step = NextStep(readers, items, combined.readers.index(readers[0]) if is_one_of_several else None)
        before(step)
        fetched = CombinedReader.take(combined)
        after(step)
        return fetched

    Patches().set(combined, "take", take)


def share_out(reader: Reader, item: Item, counts: list[int]) -> None:
    """All ranks call this to give an item other `counts`. A rank that is left with none borrows a batch."""
    reader._share_out(item, counts)


def shorten_validation(trainer: pl.Trainer, most_batches: int, note: Callable[[list[float]], None]) -> None:
    """Limit the batches of each validation loader. Before each pass, `note` gets the limits that it had."""
    loop = trainer.fit_loop.epoch_loop.val_loop

    def reset(original: Callable[[], None]) -> None:
        note(loop._max_batches)
        loop._max_batches = [min(limit, most_batches) for limit in loop._max_batches]
        original()

    Patches().wrap(loop, "reset", reset)


def watch_logs(trainer: pl.Trainer, note: Callable[[list[LoggedValue], int | None, bool], None]) -> None:
    """After each batch and each pass, `note` gets the values, the loop's `dataloader_idx`, and whether it was a batch.

    Values that the user has asked to keep to one rank are left out.
    """

    def read(on_step: bool) -> None:
        results = trainer._results
        assert results is not None
        values = []
        for entry in results.values():
            meta = entry.meta
            is_local = meta.sync.rank_zero_only or not (entry.is_tensor or entry.value.sync_on_compute)
            is_due = meta.on_step and meta.dataloader_idx == results.dataloader_idx if on_step else meta.on_epoch
            # Lightning has just filled these caches, so reading them computes nothing and needs no other rank.
            value = entry._forward_cache if on_step else entry._computed
            if is_due and not (is_local or entry.has_reset) and isinstance(value, torch.Tensor) and value.numel() == 1:
                _, name = results._forked_name(entry, on_step)
                values.append(LoggedValue(name, meta.dataloader_idx, value.item()))
        note(values, results.dataloader_idx, on_step)

    def end(on_step: bool, original: Callable[[], None]) -> None:
        original()
        read(on_step)

    Patches().wrap(trainer._logger_connector, "on_batch_end", partial(end, True))
    Patches().wrap(trainer._logger_connector, "on_epoch_end", partial(end, False))


def as_step_gets_it(trainer: pl.Trainer, batches: list[Any]) -> Any:
    """Take one batch of each training loader through the hooks that lead to `training_step`."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    batch = trainer.precision_plugin.convert_input(combined._spec.unflatten(batches))
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
