"""Lightning's connector for checkpoints, through which the ranks load and save together."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_lockstep.adapters.checkpoints.loading import load_together
from lightning_lockstep.adapters.patches import Subclass

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _CheckpointConnector = object

log = logging.getLogger("lightning.pytorch.lockstep")


class CheckpointConnector(Subclass, _CheckpointConnector):
    @override
    def attach(self, run: "TrainerRun") -> None:
        self._run = run
        self._is_restored = False

    @override
    def resume_start(self, checkpoint_path: Any = None, **options: Any) -> None:  # type: ignore[override]
        load = partial(load_together, self._run.context, partial(super().resume_start, **options))
        load(checkpoint_path)
        if self._run.rescue is not None:
            self._run.rescue.load_if_later(load, checkpoint_path)

    @override
    def restore_model(self) -> None:
        if self._run.is_fit:
            self._run.resuming.read(self._loaded_checkpoint)
        super().restore_model()

    @override
    def restore_training_state(self) -> None:
        super().restore_training_state()
        self._run.resuming.set_counters()

    @override
    def resume_end(self) -> None:
        self._is_restored = True
        super().resume_end()

    @override
    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint, run = super().dump_checkpoint(weights_only), self._run
        if run.engine.trains and not weights_only:
            run.saving.amendment().apply_to(checkpoint)
        return checkpoint

    def save_together(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """All ranks call this in the place of `trainer.save_checkpoint`. After a failure, rank 0 saves alone."""
        engine, world = self._run.engine, self._run.context.agreement.world
        if world.failed:
            if world.rank:
                return
            if reason := self._why_not_savable():
                # Raising here would hide the failure that Lightning is handling.
                log.error("The checkpoint %s was not written, since %s. Earlier ones are intact.", filepath, reason)
                return
            if engine.trains and (shortfalls := self._run.saving.amendment().entry["shortfalls"]):
                log.warning("The checkpoint %s lacks %s.", filepath, "; and ".join(shortfalls))
        elif engine.trains:
            engine.collectives.announce()  # A rank may be sitting this evaluation batch out.
            engine.agreement.exchange("save_checkpoint")
            self._run.logs.merge()
            engine.replica.sync_buffers()
            engine.replica.check_equal("save_checkpoint")
        save(filepath, *args, **kwargs)

    def _why_not_savable(self) -> str | None:
        if not self._is_restored:  # An untrained model would take the place of the checkpoint that was to be loaded.
            return "set-up failed"
        return self._run.engine.why_not_committed() if self._run.engine.trains else None
