"""With `reload_dataloaders_every_n_epochs`, building a resumed fit's loaders as the unbroken run built its own."""

from collections.abc import Callable
from typing import Any, TypedDict

from lightning_lockstep.adapters.checkpoints.settings import HookSettings, Values
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data import randomness


class Load(TypedDict):
    """What a loader hook could go by when it was last called."""

    epoch: int
    random: randomness.RandomState
    attributes: Values


class Reloads:
    """`latest` has each stage's latest load."""

    def __init__(self, context: Context, settings: HookSettings) -> None:
        self.latest: dict[str, Load] = {}
        self._context = context
        self._settings = settings
        self._to_repeat: dict[str, Load] = {}

    def repeat(self, saved: dict[str, Load]) -> None:
        """Have each stage's next load be the saved one."""
        if self._context.trainer.reload_dataloaders_every_n_epochs:
            self.latest = dict(saved)
            self._to_repeat = dict(saved)

    def call(self, stage: Stage, hook: Callable[[], Any]) -> Any:
        """Call a loader hook, such as `train_dataloader`."""
        trainer, device = self._context.trainer, self._context.agreement.world.device
        if not trainer.reload_dataloaders_every_n_epochs or trainer.state.fn != "fit":
            return hook()
        now = Load(
            epoch=trainer.current_epoch, random=randomness.capture(device), attributes=self._settings.attributes()
        )
        earlier = self._to_repeat.pop(stage.value, None)
        if earlier is None:
            self.latest[stage.value] = now
            return hook()
        self._go_to(earlier)
        try:
            return hook()
        finally:
            self._go_to(now)

    def _go_to(self, load: Load) -> None:
        context = self._context
        context.trainer.fit_loop.epoch_progress.current.completed = load["epoch"]
        context.trainer.fit_loop.epoch_progress.current.processed = load["epoch"]
        randomness.restore(load["random"], context.agreement.world.device)
        self._settings.restore_attributes(load["attributes"])
