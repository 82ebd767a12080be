"""Taking back what a step has done, so that it can be run again."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.data import randomness
from lightning_lockstep.gradients.buffers import BufferCopy


class Snapshot:
    """The metrics, the buffers, the held logs and this rank's own random stream, as they are now."""

    def __init__(self, context: Context, metrics: Metrics, logs: Logs) -> None:
        self._streams = context.engine.random
        self._device = context.agreement.world.device
        self._restore_metrics = metrics.snapshot()
        self._buffers = BufferCopy(context.module)
        self._statistics = context.engine.statistics
        self._logs = logs
        self._held = logs.held.copy()
        with self._streams.own():
            self._random_state = randomness.capture(self._device)

    def restore(self) -> None:
        """This can be called any number of times."""
        self._restore_metrics()
        self._buffers.restore()
        self._statistics.forget()
        self._logs.held = self._held.copy()
        with self._streams.own():
            randomness.restore(self._random_state, self._device)

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Whatever happens in here is undone at the end."""
        try:
            yield
        finally:
            self.restore()
