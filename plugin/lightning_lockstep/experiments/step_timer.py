"""Where a job's steps spend their time, under any strategy, and the busy share that follows from it."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from typing_extensions import override

from lightning_lockstep import LockstepStrategy, ParameterServerStrategy
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.timed_loop import time_other_strategy
from lightning_lockstep.experiments.measure import from_all_ranks
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.timing.clock import Part, StepClock
from lightning_lockstep.timing.step_times import pool

_COMPUTING = (Part.FORWARD, Part.BACKWARD, Part.UPDATE)


class StepTimer(Callback):
    """Times Lightning's own strategies. Ours time themselves."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._clock: StepClock | None = None
        self._by_rank: list[dict[str, float]] = []

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not hasattr(trainer.strategy, "step_times"):
            self._clock = time_other_strategy(trainer, self._patches)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._patches.undo()
        if self._clock is not None:
            self._by_rank = pool(from_all_ranks(trainer, self._clock.tally())).as_list()
            self._clock = None

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._patches.undo()

    def fill_in(self, result: Result, strategy: Any) -> None:
        """Call this after the fit."""
        result.step_times = getattr(strategy, "step_times", self._by_rank) or None
        if result.step_times and _tells_computing_from_waiting(strategy):
            result.busy_share = [sum(own[part] for part in _COMPUTING) / sum(own.values()) for own in result.step_times]


def _tells_computing_from_waiting(strategy: Strategy) -> bool:
    """Lightning's `ddp` waits inside backward, and a parameter server's trainers inside forward and backward.

    DataParallel has one set of step times for all its devices, so the Meter takes their shares.
    """
    is_ours = isinstance(strategy, LockstepStrategy) and not isinstance(strategy, ParameterServerStrategy)
    return is_ours or isinstance(strategy, SingleDeviceStrategy)
