"""The parts of a Trainer call that only training needs."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from lightning_lockstep.adapters.trainer import checkpoint_entry
from lightning_lockstep.adapters.trainer.automatic import AutomaticSteps
from lightning_lockstep.adapters.trainer.averaging import Averaging
from lightning_lockstep.adapters.trainer.backward import Backward
from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.collectives import Collectives
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.manual import ManualSteps

log = logging.getLogger("lightning.pytorch.lockstep")


class Fit:
    """All ranks make one together, once the optimizers exist."""

    def __init__(self, context: Context, batches: Batches, collectives: Collectives) -> None:
        self._context, self.batches, trainer = context, batches, context.trainer
        self.averaging = Averaging(context)
        self.backwards = Backward(context, self.averaging, collectives)
        self.automatic = AutomaticSteps(context, batches, self.backwards)
        self.manual = ManualSteps(context, batches, self.backwards)
        self.bookmarks = checkpoint_entry.Bookmarks(context, batches, self.automatic, self.averaging.reducer)

        context.patches.wrap(trainer.fit_loop, "on_advance_end", self._end_epoch)
        context.patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._validate)
        context.patches.wrap(trainer, "save_checkpoint", self._save)
        context.patches.wrap(trainer._checkpoint_connector, "dump_checkpoint", self._dump)

    def backward(self, loss: torch.Tensor, differentiate: Callable[[torch.Tensor], None]) -> None:
        (self.automatic if self.automatic.is_prepared else self.manual).backward(loss, differentiate)

    def update(self, optimizer: Any, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        try:
            if self._context.module.automatic_optimization:
                return step(closure)
            return self.manual.update(optimizer, closure, step)
        finally:
            self.averaging.show_groups()

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self.batches.sync_buffers()
        self.averaging.check_replicas(f"the end of epoch {self._context.trainer.current_epoch}")
        original()

    def _validate(self, run: Callable[[], Any]) -> Any:
        self.batches.sync_buffers()
        return run()

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        world = self._context.agreement.world
        if not world.failed:
            self._context.agreement.exchange("save_checkpoint")
            self.batches.sync_buffers()
            self.averaging.check_replicas("save_checkpoint")
        elif world.rank:
            return
        elif reason := self.averaging.why_not_whole():
            # Raising here would hide the failure that Lightning is handling.
            log.error("The checkpoint %s was not written, since %s. Earlier ones are intact.", filepath, reason)
            return
        save(filepath, *args, **kwargs)

    def _dump(self, dump: Callable[..., dict[str, Any]], weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = dump(weights_only)
        if not weights_only:
            checkpoint[checkpoint_entry.KEY] = self.bookmarks.state(together=not self._context.agreement.world.failed)
        return checkpoint
