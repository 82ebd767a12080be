"""Putting the entry together from the ranks' marks, or after a failure from this rank's alone."""

import copy
import math
from typing import Any

import torch

from lightning_lockstep.adapters.checkpoints import logged_totals
from lightning_lockstep.adapters.checkpoints.amendment import Amendment
from lightning_lockstep.adapters.checkpoints.averaging import AverageSwaps
from lightning_lockstep.adapters.checkpoints.choice import Choice, choose
from lightning_lockstep.adapters.checkpoints.cut import changed_since
from lightning_lockstep.adapters.checkpoints.entry import FORMAT, Entry, LastBatch, RankEntry, is_storable, storable
from lightning_lockstep.adapters.checkpoints.loader_states import borrowed, describe_batches, readers_of
from lightning_lockstep.adapters.checkpoints.marks import Marks, Totals
from lightning_lockstep.adapters.checkpoints.points import Cursor, Point
from lightning_lockstep.adapters.checkpoints.resume import Resuming
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.metrics.metric_states import MetricState, metrics_in

OWN_STREAMS = "the other ranks' own random streams, so dropout and augmentation go on with other numbers"


class Saving:
    """Lasts for one fit. Once that has stopped, all checkpoints stand for the same point."""

    def __init__(self, context: Context, cursor: Cursor, marks: Marks, resuming: Resuming, logs: Logs) -> None:
        self.stopped: Amendment | None = None  # Set once a signal or a failure has stopped the fit.
        self._context = context
        self._cursor = cursor
        self._marks = marks
        self._resuming = resuming
        self._logs = logs
        self._swaps = AverageSwaps(context)
        self._world = context.agreement.world

    def amendment(self) -> Amendment:
        """All ranks call this, unless the job has failed."""
        if self.stopped is None and self._world.failed:
            self.stopped = self._build_amendment(is_stopping=True)
        return self.stopped or self._build_amendment(is_stopping=False)

    def stop_for_signal(self, keeps_should_stop: bool) -> None:
        """All ranks call this as they leave the fit."""
        self.stopped = self._build_amendment(is_stopping=True)
        self.stopped.entry["should_stop"] &= keeps_should_stop

    def _build_amendment(self, is_stopping: bool) -> Amendment:
        if (loaded := self._resuming.not_yet_resumed(is_stopping)) is not None:
            return loaded
        context, is_alone = self._context, self._world.failed
        unmerged = self._logs.replay_own() if is_alone else []
        choice = choose(context, self._cursor, self._marks, is_stopping, is_alone)
        mark, totals = choice.mark, choice.mark.totals or self._marks.take_totals()
        if unmerged and context.agreement.size > 1 and choice.point in (Point.BATCH_END, Point.EPOCH_END):
            choice.shortfalls.append(f"the other ranks' parts of the last values logged as {_listed(unmerged)}")
        return Amendment(
            self._entry(choice, totals, is_stopping),
            loops=self._counters(choice),
            counts_update=choice.is_past_update and self._update_is_uncounted(),
            is_average_swapped=self._swaps.is_swapped,
            tensors={**(mark.weights.tensors if mark.weights else {}), **mark.tensors},
            optimizer_groups=mark.weights.optimizer_groups if mark.weights else [],
            callback_states=mark.callback_states or {},
        )

    def _entry(self, choice: Choice, totals: Totals, is_stopping: bool) -> Entry:
        context, marks, mark = self._context, self._marks, choice.mark
        trainer, agreement, collectives = context.trainer, context.agreement, context.engine.collectives
        fit, connector = trainer.fit_loop, trainer._logger_connector
        own = self._rank_entry(choice, totals)
        window = mark.gradients
        if not self._world.failed:
            ranks = agreement.gather_objects("save_checkpoint", own)
            window = marks.gradients.save_together() if choice.saves_live_gradients else window
        else:
            ranks = self._ranks_from_own(own, choice, totals)
            window = storable(marks.gradients.save_alone() if choice.saves_live_gradients else window)
        if context.module.automatic_optimization and not (choice.point.is_in_epoch or marks.cut):
            window = None

        callback_metrics, step_logs = totals.callback_metrics, {}
        if choice.point is Point.BATCH_END and connector._first_loop_iter is not None:
            values = fit.epoch_loop._results.metrics(on_step=True)  # Lightning reads them after the batch's hooks.
            callback_metrics, step_logs = {**callback_metrics, **values["callback"]}, values["log"]
        elif marks.cut is not None:
            callback_metrics = connector._callback_metrics
        return Entry(
            format=FORMAT,
            world_size=agreement.size,
            point=choice.point.value,
            to_come=choice.to_come,
            batches_done=mark.batches,
            is_cut_short=marks.cut is not None,
            should_stop=is_stopping and bool(trainer.should_stop) and not choice.repeats_batches,
            loaders=list(map(describe_batches, readers_of(fit))),
            loads=dict(marks.reloads.latest),
            before_cut=marks.before_cut and changed_since(context, marks.before_cut),
            stopped_by=[] if choice.repeats_batches or choice.point is Point.FINISHED else self._early_stoppers(),
            extremes=marks.metrics.extremes(),
            ranks=ranks,
            window=window,
            callback_metrics=_tensors(callback_metrics),
            step_logs=_tensors(step_logs),
            logging_hook=connector._current_fx,
            validation_batches=dict(fit.epoch_loop.val_loop._seen_batches_per_dataloader),
            padded_steps=[stage.value for stage in Stage if collectives.wants_padding(stage)],
            unbalanced_steps=[stage.value for stage in Stage if collectives.needs_equal_batches(stage)],
            shortfalls=choice.shortfalls,
        )

    def _rank_entry(self, choice: Choice, totals: Totals) -> RankEntry:
        marks, mark = self._marks, choice.mark
        generators = mark.generators or marks.take_generators()
        common, own = generators.streams.states()
        if generators.before_read_ahead is not None and own is None:
            common = generators.before_read_ahead
        elif generators.before_read_ahead is not None and own is not None:
            own["state"] = generators.before_read_ahead
        at_start = marks.at_start or generators.streams
        last_batch = None
        if choice.point is Point.BATCH_END and self._cursor.any_reads_batch(choice.to_come):
            before = marks.bookmarks_around_step()[0] if choice.is_past_update else marks.before_last_batch
            last_batch = LastBatch(bookmarks=before, outputs=storable(marks.outputs or {}))
        states = {path: saved.contribution for path, saved in totals.metrics.items()}
        return RankEntry(
            **generators.loaders,
            random=common,
            own_random=own,
            random_at_start=None if mark.total_batches else at_start.states(),
            bookmarks=mark.bookmarks,
            last_batch=last_batch,
            logged=logged_totals.as_plain(totals.logged),
            metrics=self._states_to_save(states, choice),
            settings=marks.final_settings or marks.settings.save(totals.attributes),
        )

    def _states_to_save(self, states: dict[str, MetricState | None], choice: Choice) -> dict[str, MetricState]:
        """Leave out the states that cannot be stored, and add a shortfall for them to `choice`.

        Lightning resets a validation's logged Metrics after its last hook. A resumed fit would not, so they are saved
        as reset.
        """
        results = self._context.trainer.fit_loop.epoch_loop.val_loop._results
        logged = [entry.value for entry in results.values() if not entry.is_tensor]
        is_reset_next = choice.point is Point.VALIDATION_END
        reset = {id(part) for metric in logged for part in metrics_in(metric) if is_reset_next}
        found = self._marks.metrics.all(searches=False)
        kept = {path: {} if id(found.get(path)) in reset else state or {} for path, state in states.items()}
        if lost := [path for path, state in kept.items() if not is_storable(state)]:
            choice.shortfalls.append(f"the states of {_listed(lost)}, which hold objects other than tensors")
        return {path: storable(state) for path, state in kept.items() if path not in lost}

    def _early_stoppers(self) -> list[str]:
        trainer, kind = self._context.trainer, self._context.lightning.callbacks.EarlyStopping
        stoppers = (each for each in trainer.callbacks if isinstance(each, kind) and trainer.should_stop)
        return [each.state_key for each in stoppers if _has_fired(each, trainer._logger_connector._callback_metrics)]

    def _ranks_from_own(self, own: RankEntry, choice: Choice, totals: Totals) -> list[RankEntry]:
        """All that is equal on all ranks, and what the others have told this one of their loaders and Metrics."""
        agreement, others = self._context.agreement, choice.mark.others
        if agreement.size == 1:
            return [own]
        choice.shortfalls.append(OWN_STREAMS)
        if totals.mirrored is None and (used := [path for path, state in own["metrics"].items() if state]):
            choice.shortfalls.append(f"what the other ranks had given to {_listed(used)}")
        per_step = [reader.rule.batches_per_step for reader in readers_of(self._context.trainer.fit_loop)]
        ranks = []
        for rank in range(agreement.size):
            entry = own.copy()
            if rank != agreement.rank:
                entry["own_random"] = None
                entry["random_at_start"] = own["random_at_start"] and (own["random_at_start"][0], None)
                entry["metrics"] = self._mirrored_states(rank, own, choice, totals)
            if others is not None:
                entry.update(others[rank].loaders_now(others[agreement.rank], own, own["bookmarks"], per_step))  # type: ignore[typeddict-item]
                entry["bookmarks"] = others[rank].bookmarks_now(own["bookmarks"])
            elif rank != agreement.rank:
                entry["streams"] = []
                entry["bookmarks"] = own["bookmarks"] and [each and borrowed(each) for each in own["bookmarks"]]
            if own["last_batch"] is not None and others is not None:
                before = others[rank].bookmarks_now(own["last_batch"]["bookmarks"])
                entry["last_batch"] = LastBatch(bookmarks=before, outputs=own["last_batch"]["outputs"])
            ranks.append(entry)
        return ranks

    def _mirrored_states(self, rank: int, own: RankEntry, choice: Choice, totals: Totals) -> dict[str, MetricState]:
        """A Metric that this rank has reset since the last exchange counts as reset on all."""
        own_rank = self._context.agreement.rank
        mirrored = (totals.mirrored or {}).items()
        states = {
            path: by_rank.get(rank) for path, by_rank in mirrored if own["metrics"].get(path) or own_rank not in by_rank
        }
        return self._states_to_save(states, choice)

    def _counters(self, choice: Choice) -> dict[str, Any]:
        """Lightning's own, if they must go back or ahead, so that the checkpoint means the same under `ddp`."""
        mark, loop = choice.mark, self._context.trainer.fit_loop.epoch_loop
        progress = loop.batch_progress.state_dict()
        if choice.point is not Point.BATCH and not choice.is_past_update:
            return {}
        if progress["current"]["ready"] > mark.batches:
            progress["is_last_batch"] = False
        progress["current"] = dict.fromkeys(progress["current"], mark.batches)
        progress["total"] = dict.fromkeys(progress["total"], mark.total_batches)
        return {
            "epoch_loop.batch_progress": progress,
            "epoch_loop.state_dict": {"_batches_that_stepped": mark.logger_steps},
        }

    def _update_is_uncounted(self) -> bool:
        steps = self._context.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current
        return self._context.module.automatic_optimization and steps.ready > steps.completed


def _has_fired(stopper: Any, metrics: dict[str, Any]) -> bool:
    if stopper.stopped_epoch or stopper.wait_count >= max(1, stopper.patience):
        return True
    if stopper.monitor not in metrics:
        return False
    # In epoch 0, a threshold or a value that is not finite leaves no trace. So ask a copy with endless patience.
    twin = copy.copy(stopper)
    twin.patience = math.inf
    should_stop, _ = twin._evaluate_stopping_criteria(metrics[stopper.monitor].squeeze())
    return bool(should_stop)


def _tensors(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value.detach().cpu() for name, value in values.items() if isinstance(value, torch.Tensor)}


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))
