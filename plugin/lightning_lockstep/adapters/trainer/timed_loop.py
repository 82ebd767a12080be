"""Timing the training steps of a strategy whose loops are Lightning's own, as DataParallel's are."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_lockstep.adapters.patches import Patches, Subclass
from lightning_lockstep.timing.clock import Activity, Part, StepClock

if TYPE_CHECKING:
    from lightning.pytorch.loops import _TrainingEpochLoop
else:
    _TrainingEpochLoop = object

_PARTS_BY_METHOD = {
    "batch_to_device": Part.DATA,
    "training_step": Part.FORWARD,
    "backward": Part.BACKWARD,
    "optimizer_step": Part.UPDATE,
}


class TimedLoop(Subclass, _TrainingEpochLoop):
    """It starts and stops the clock, and times the loading. The strategy switches it for the other parts."""

    @override
    def attach(self, clock: StepClock) -> None:
        self._clock = clock
        self._before_fetch: Activity = Part.OTHER

    @override
    def advance(self, data_fetcher: Any) -> None:
        begun = self.batch_progress.total.ready
        self._clock.start(Part.OTHER)
        try:
            super().advance(data_fetcher)
            if self.batch_progress.total.ready > begun:  # A resumed loop may come here only to validate.
                self._clock.finish()
        finally:
            self._clock.stop()

    @override
    def _on_before_fetch(self) -> None:
        super()._on_before_fetch()
        self._before_fetch = self._clock.switch(Part.DATA)

    @override
    def _on_after_fetch(self) -> None:
        self._clock.switch(self._before_fetch)
        super()._on_after_fetch()


def time_other_strategy(trainer: Any, patches: Patches) -> StepClock:
    """Time a fit under one of Lightning's own strategies, until `patches` are undone. Call it in `on_train_start`."""
    clock = StepClock(trainer.strategy.root_device)
    patches.subclass(trainer.fit_loop.epoch_loop, TimedLoop, clock)
    for method, part in _PARTS_BY_METHOD.items():
        patches.wrap(trainer.strategy, method, partial(_timed, clock, part))
    return clock


def _timed(clock: StepClock, part: Part, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with clock.during(part):
        return method(*args, **kwargs)
