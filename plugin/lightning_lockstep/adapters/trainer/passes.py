"""Telling the engine's history where a fit's passes begin, since `gather` reads an epoch's outputs by them."""

from collections.abc import Callable
from typing import Any

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.engine.records import Stage


def mark_passes(context: Context) -> None:
    history, fit = context.engine.history, context.trainer.fit_loop

    def start_epoch(start: Callable[[], None]) -> None:
        history.begin_pass(Stage.TRAINING)
        start()

    def validate(run: Callable[[], Any]) -> Any:
        history.begin_pass(Stage.VALIDATION)
        result = run()
        history.return_to(Stage.TRAINING)
        return result

    context.patches.wrap(fit, "on_advance_start", start_epoch)
    context.patches.wrap(fit.epoch_loop.val_loop, "run", validate)
