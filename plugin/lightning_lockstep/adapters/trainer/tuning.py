"""The learning rate finder, which runs a fit within the fit and then rewinds it from a checkpoint."""

import sys
from collections.abc import Callable
from typing import Any

from lightning_lockstep.adapters.checkpoints.resume import Resuming
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader
from lightning_lockstep.adapters.trainer.context import Context


def tuner_is_leaving(context: Context) -> bool:
    """For teardown. `Tuner` ends its fit with an exception, which all ranks raise together."""
    return isinstance(sys.exception(), context.lightning.TunerExitException)


class Tuning:
    """Leaves the data after a search in the order that one process has.

    The finder puts the global random state back when it is done. Lightning's loaders draw their seeds as they are set
    up, and ours when they are first read, which here could be on the other side of that reset.
    """

    def __init__(self, context: Context, resuming: Resuming) -> None:
        self._context = context
        self._resuming = resuming
        self._is_searching = False

    def watch_finders(self) -> None:
        context = self._context
        for callback in context.trainer.callbacks:
            if isinstance(callback, context.lightning.callbacks.LearningRateFinder):
                context.patches.wrap(callback, "lr_find", self._search)

    def on_new_loader(self) -> None:
        # The finder also sets the data up as an error passes through it, when the other ranks may be gone.
        if self._is_searching and sys.exception() is None:
            self._start_loader()

    def _search(self, lr_find: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._start_loader()
        self._is_searching = True
        try:
            with self._resuming.trial():
                lr_find(*args, **kwargs)
        finally:
            self._is_searching = False

    def _start_loader(self) -> None:
        if isinstance(loader := self._context.trainer.fit_loop._combined_loader, CombinedReader):
            loader.start()
