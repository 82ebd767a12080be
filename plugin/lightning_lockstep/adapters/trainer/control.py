"""The fixed points at which the ranks agree on logged values, on stopping and on validating."""

import operator
import time
from collections.abc import Callable
from functools import reduce
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_lockstep.adapters.trainer.collectives import Collectives, Habits
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.signals import FaultGuard
from lightning_lockstep.gradients.replication import BufferSync
from lightning_lockstep.health.notices import warn
from lightning_lockstep.health.stragglers import Stragglers


class Control:
    """Lightning's loops read `trainer.should_stop` between hooks, so the ranks pool it before each such read."""

    def __init__(self, context: Context, logs: Logs, collectives: Collectives, faults: FaultGuard) -> None:
        self._context, self._logs, self._collectives, self._faults = context, logs, collectives, faults
        self._agreement, self._trainer = context.agreement, context.trainer
        self._stragglers = Stragglers(context.agreement.size)
        self._waited_s = 0.0
        patches, fit, connector = context.patches, self._trainer.fit_loop, self._trainer._logger_connector

        # Lightning broadcasts rank 0's SIGTERM flag before every batch. Signals travel in `end_batch` instead.
        patches.set(fit.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        patches.wrap(connector, "epoch_end_reached", self._then(logs.merge))
        patches.wrap(connector, "on_epoch_end", self._first(logs.merge))
        if self._trainer.state.fn != "fit":
            return
        patches.wrap(fit, "run", self._run_fit)
        patches.wrap(fit, "on_run_start", self._then(self._pool))
        patches.wrap(fit, "on_advance_end", self._then(self._pool))
        patches.wrap(fit.epoch_loop, "on_run_start", self._then(self._pool))
        patches.wrap(fit.epoch_loop, "on_advance_end", self._after_batch)
        patches.wrap(fit.epoch_loop.val_loop, "run", self._then(self._pool))
        # ModelCheckpoint and EarlyStopping come right after this hook.
        patches.wrap(context.module, "on_train_epoch_end", self._then(logs.merge))
        if is_overridden("on_train_batch_start", context.module):
            patches.wrap(context.module, "on_train_batch_start", self._skip_rest_of_epoch_together)
        if self._trainer._val_check_time_interval is not None:
            patches.wrap(fit.epoch_loop, "_should_check_val_fx", self._validate_together)
        for callback in self._trainer.callbacks:
            if isinstance(callback, ModelCheckpoint):  # it may monitor what another callback logs in the same hook
                patches.wrap(callback, "_monitor_candidates", self._first(self._merge_unless_failed))

    def end_batch(self, kind: str, can_stop: bool = True, buffers: BufferSync | None = None) -> None:
        """All ranks call this after every batch's hooks, in any stage."""
        agreement, trainer = self._agreement, self._trainer
        logged, scalars = self._logs.outgoing()
        habits = self._collectives.habits.get(kind, Habits())
        waited_s, self._waited_s = agreement.waited_s - self._waited_s, agreement.waited_s
        has_buffers = buffers is not None and buffers.has_buffers
        record = (trainer.should_stop, self._faults.pending, tuple(habits), waited_s, has_buffers, logged)
        records, everyones_scalars = agreement.exchange_with_scalars("the end of a batch", record, scalars)
        stops, signals, all_habits, all_waited_s, have_buffers, all_logged = zip(*records, strict=True)
        trainer.should_stop = any(stops)
        if buffers is not None:
            buffers.any_rank_has_buffers = any(have_buffers)
        if any(all_logged):
            self._logs.merge_step(list(all_logged), everyones_scalars)
        if all_habits.count(habits) != agreement.size:
            self._collectives.learn(kind, list(all_habits))
        if trainer.training:
            self._stragglers.note(all_waited_s)
        self._logs.end_batch()
        if can_stop and any(signals):
            self._act(signals)

    def _act(self, signals: tuple[int, ...]) -> None:
        self._faults.act(reduce(operator.or_, signals))

    def _pool(self) -> None:
        trainer = self._trainer
        self._logs.leave_batch()
        record = (trainer.should_stop, self._faults.pending)
        stops, signals = zip(*self._agreement.exchange("deciding whether to stop", record), strict=True)
        trainer.should_stop = any(stops)
        if trainer.training:
            self._logs.merge()
        if not trainer.fit_loop._should_accumulate():
            self._act(signals)

    def _run_fit(self, run: Callable[[], None]) -> None:
        self._pool()
        started = time.perf_counter()
        run()
        if report := self._stragglers.report(time.perf_counter() - started):
            warn(self._agreement.rank, report)

    def _after_batch(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        if any(config.reduce_on_plateau for config in self._trainer.lr_scheduler_configs):
            self._pool()  # their `lr_scheduler_step` hook is the last before the loop decides

    def _skip_rest_of_epoch_together(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        response = hook(*args, **kwargs)
        if any(self._agreement.exchange("on_train_batch_start", response == -1)):
            self._logs.leave_batch()
            return -1
        return response

    def _validate_together(self, is_due: Callable[..., bool], *args: Any) -> bool:
        return any(self._agreement.exchange("deciding whether to validate", is_due(*args)))

    def _merge_unless_failed(self) -> None:
        if not self._agreement.world.failed:
            self._logs.merge()

    @staticmethod
    def _then(action: Callable[[], None]) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            action()
            return result

        return wrapper

    @staticmethod
    def _first(action: Callable[[], None]) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        return wrapper
