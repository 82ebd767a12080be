"""What a checkpoint needs, beyond Lightning's own, for a resumed run to end where an unbroken one does."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from lightning.pytorch.loops.evaluation_loop import RestartStage
from lightning.pytorch.utilities.combined_loader import CombinedLoader

from lightning_lockstep.bridge.combined import FedLoader
from lightning_lockstep.bridge.context import Context
from lightning_lockstep.bridge.training import AutomaticSteps, Batches
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients.reducer import Reducer
from lightning_lockstep.gradients.weighting import Window
from lightning_lockstep.sharding import randomness
from lightning_lockstep.sharding.feeds import Feed
from lightning_lockstep.sharding.sampled_feed import SampledFeed

KEY = "lockstep"
FORMAT = 1


def read_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    state = checkpoint.get(KEY)
    if state is not None and (not isinstance(state, dict) or state.get("format") != FORMAT):
        found = state.get("format") if isinstance(state, dict) else state
        raise ConfigurationError(
            f"The checkpoint's '{KEY}' entry has format {found!r}, and this version reads format {FORMAT}. Upgrade "
            "lightning-lockstep, or delete the entry to resume as from any Lightning checkpoint."
        )
    return state


class Bookmarks:
    """Takes down where a fit is. docs/checkpoints.md lists the fields."""

    def __init__(self, context: Context, batches: Batches, steps: AutomaticSteps, reducer: Reducer) -> None:
        self._context, self._batches, self._steps, self._reducer = context, batches, steps, reducer
        self._fit = fit = context.trainer.fit_loop
        self._before_validation: dict[str, Any] | None = None
        # Unwrapped, since asking must not communicate.
        self._validation_is_due = type(fit.epoch_loop)._should_check_val_fx
        context.patches.wrap(fit.epoch_loop.val_loop, "run", self._validate)
        context.patches.wrap(fit.epoch_loop.val_loop, "_on_evaluation_epoch_end", self._finish_validation)

    def state(self, together: bool) -> dict[str, Any]:
        """With `together`, all ranks call this. Without, it lacks what only the other ranks know."""
        context, fit = self._context, self._fit
        agreement, progress = context.agreement, fit.epoch_loop.batch_progress
        mine = {**(self._before_validation or _random_states(context)), "bookmarks": self._bookmarks()}
        just_trained = progress.current.processed > progress.current.completed
        state = {
            "format": FORMAT,
            "world_size": agreement.size,
            "ranks": agreement.gather_objects("save_checkpoint", mine) if together else [mine],
            "batches_done": progress.current.processed,
            "loaders": [_describe(feed) for feed in _feeds(fit)],
            "validation_due": self._before_validation is not None
            or (just_trained and self._validation_is_due(fit.epoch_loop, fit._data_fetcher)),  # type: ignore[arg-type]
            "callback_metrics": {
                k: v.detach().cpu()
                for k, v in context.trainer._logger_connector._callback_metrics.items()
                if hasattr(v, "detach")
            },
            "window": None,
        }
        mid_window = context.module.automatic_optimization and progress.current.processed and fit._should_accumulate()
        if together and mid_window:
            state["window"] = self._window()
        return state

    def _bookmarks(self) -> list[Any] | None:
        done, step = self._fit.epoch_loop.batch_progress.current.processed, self._batches.step
        if not step.items or self._batches.number not in (done - 1, done):
            return None
        if self._batches.number == done and self._fit.epoch_loop.batch_progress.current.ready == done:
            return None  # that step was an earlier epoch's
        return [item and (item.before if self._batches.number == done else item.after) for item in step.items]

    def _window(self) -> dict[str, Any]:
        """Gradients accumulated so far. Their mean on every rank is as good as each rank's own."""
        arrivals, window, agreement = self._reducer.arrivals, self._steps.window, self._context.agreement
        pairs = zip(arrivals.names, arrivals.parameters, arrivals.unreduced, strict=True)
        gradients: dict[str, Any] = {}
        for theirs in agreement.gather_objects("save_checkpoint", {n: p.grad for n, p, new in pairs if new}):
            for name, gradient in theirs.items():
                if gradient is not None:
                    part = gradient / agreement.size
                    gradients[name] = part if name not in gradients else gradients[name] + part
        totals = {"by_weight": window.by_weight, "first": float(window.first), "total": float(window.total)}
        return {**totals, "gradients": gradients}

    def _validate(self, run: Callable[[], Any]) -> Any:
        if not self._context.trainer.sanity_checking:
            self._before_validation = _random_states(self._context)
        result = run()
        self._before_validation = None
        return result

    def _finish_validation(self, original: Callable[[], None]) -> None:
        original()
        self._before_validation = None


class Resuming:
    """Puts a fit back where a checkpoint left it.

    Lightning restores only its counters. It starts the sampler afresh, drops a validation that was due, and skips
    that epoch's ReduceLROnPlateau step.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._fit = context, context.trainer.fit_loop
        self.steps: AutomaticSteps | None = None
        self.reducer: Reducer | None = None
        self._saved: dict[str, Any] | None = None
        self._mid_epoch = False
        self._validation_states: list[Any] | None = None
        patches, connector = context.patches, context.trainer._checkpoint_connector
        patches.wrap(connector, "restore_model", self._read)
        patches.wrap(connector, "restore_training_state", self._mend_progress)
        patches.wrap(self._fit, "on_run_start", self._start_fit)
        patches.wrap(self._fit.epoch_loop, "on_run_start", self._start_epoch)
        patches.wrap(self._fit.epoch_loop, "reset", self._reset_quietly)
        patches.wrap(self._fit.epoch_loop, "run", self._run_epoch)

    def watch(self, loader: FedLoader, training: bool) -> None:
        if training:
            loader.on_hold = lambda: self._saved is not None
        else:
            loader.on_feeds = lambda: self._restore_validation(loader)

    def _read(self, restore: Callable[[], None]) -> None:
        self._saved = read_state(self._context.trainer._checkpoint_connector._loaded_checkpoint)
        restore()

    def _mend_progress(self, restore: Callable[[], None]) -> None:
        restore()
        if self._saved is None:
            return
        trainer, epoch_loop = self._context.trainer, self._fit.epoch_loop
        trainer._logger_connector._callback_metrics.update(self._saved["callback_metrics"])
        batches, epochs = epoch_loop.batch_progress, self._fit.epoch_progress
        if self._saved["validation_due"] and batches.total.processed > batches.total.completed:
            batches.increment_completed()
        # Checkpoints are written just before the epoch's ReduceLROnPlateau step.
        at_epoch_end = epochs.total.processed > epochs.total.completed and batches.is_last_batch
        if at_epoch_end and self._plateau_can_step():
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def _start_fit(self, start: Callable[[], None]) -> None:
        start()
        if self._saved is not None:
            self._restore_random_states(self._saved)

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        start(fetcher)
        saved, self._saved = self._saved, None
        if saved is None:
            return
        epoch_loop, loader = self._fit.epoch_loop, fetcher.combined_loader
        done, mine = epoch_loop.batch_progress.current.ready, self._mine(saved)
        self._mid_epoch = done > 0
        over = done > 0 and epoch_loop._num_ready_batches_reached()
        bookmarks = self._usable_bookmarks(saved, mine, loader) if done == saved["batches_done"] and not over else None
        if bookmarks is None:
            CombinedLoader._load_state_dicts(loader, loader.held_states)
        loader.start_next_at(bookmarks, over)
        iter(fetcher)
        fetcher.fetched += done
        if done > 0:
            self._restore_random_states(saved)
            self._restore_window(saved["window"])
        if done > 0 and saved["validation_due"]:
            epoch_loop.val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION
            epoch_loop.val_loop.batch_progress.reset_on_run()

    def _reset_quietly(self, reset: Callable[[], None]) -> None:
        with warnings.catch_warnings() if self._saved is not None else nullcontext():
            if self._saved is not None:
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
            reset()

    def _run_epoch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        run(fetcher)
        if self._mid_epoch and self._plateau_can_step():
            self._fit._restarting = False
        self._mid_epoch = False

    def _usable_bookmarks(self, saved: dict[str, Any], mine: dict[str, Any], loader: FedLoader) -> list[Any] | None:
        if mine["bookmarks"] is None:
            return None
        now = [_describe(feed) for feed in loader.feeds]
        if now == saved["loaders"]:
            return list(mine["bookmarks"])
        self._context.notices.once(
            "resume",
            f"The checkpoint is from the middle of an epoch with other batches ({_show(saved['loaders'])}; now "
            f"{_show(now)}), so the rest of this epoch may repeat or miss samples. To change the device count in "
            "mid-epoch, keep the global batch size, as split_batches=True does.",
        )
        return None

    def _mine(self, saved: dict[str, Any]) -> dict[str, Any]:
        rank, ranks = self._context.agreement.rank, saved["ranks"]
        if rank < len(ranks):
            return dict(ranks[rank])
        bookmarks = ranks[0]["bookmarks"]
        return {
            **ranks[0],
            "bookmarks": bookmarks and [mark and {**mark, "loader": None, "checksum": None} for mark in bookmarks],
        }

    def _restore_random_states(self, saved: dict[str, Any]) -> None:
        agreement, mine = self._context.agreement, self._mine(saved)
        device = agreement.world.device
        for feed, (state, has_run) in zip(_feeds(self._fit), mine["train"], strict=False):
            feed.restore(state)
            feed.ran_before_resume = has_run and not feed.has_run
        self._validation_states = mine["validation"]
        if isinstance(validation := self._fit.epoch_loop.val_loop._combined_loader, FedLoader) and validation._feeds:
            self._restore_validation(validation)
        randomness.restore(mine["random"], device)
        if agreement.rank >= len(saved["ranks"]):
            randomness.diverge(agreement.rank, device)
        if len(saved["ranks"]) < saved["world_size"]:
            self._context.notices.once(
                "resume alone",
                "The checkpoint was written by rank 0 alone after a failure, so it lacks the other ranks' random "
                "states and any half-accumulated gradients. The samples are the right ones, but dropout will differ.",
            )

    def _restore_validation(self, loader: FedLoader) -> None:
        states, self._validation_states = self._validation_states, None
        device = self._context.agreement.world.device
        now = randomness.capture(device)
        for feed, (state, has_run) in zip(loader.feeds, states or (), strict=False):
            feed.restore(state)
            feed.ran_before_resume = has_run and not feed.has_run
        randomness.restore(now, device)

    def _restore_window(self, saved: dict[str, Any] | None) -> None:
        if saved is None or self.steps is None or self.reducer is None:
            return
        self.steps.window = window = Window()
        window.by_weight, window.first, window.total = saved["by_weight"], saved["first"], saved["total"]
        for name, parameter in zip(self.reducer.arrivals.names, self.reducer.arrivals.parameters, strict=True):
            if name in saved["gradients"]:
                self.reducer.accumulate(parameter, saved["gradients"][name].to(parameter.device, copy=True))

    def _plateau_can_step(self) -> bool:
        trainer = self._context.trainer
        known = trainer._logger_connector._callback_metrics
        return all(config.monitor in known for config in trainer.lr_scheduler_configs if config.reduce_on_plateau)


def _feeds(loop: Any) -> list[Feed]:
    loader = loop._combined_loader
    return loader._feeds or [] if isinstance(loader, FedLoader) else []


def _random_states(context: Context) -> dict[str, Any]:
    fit = context.trainer.fit_loop
    return {
        "random": randomness.capture(context.agreement.world.device),
        "train": [(feed.capture(), feed.has_run) for feed in _feeds(fit)],
        "validation": [(feed.capture(), feed.has_run) for feed in _feeds(fit.epoch_loop.val_loop)],
    }


def _describe(feed: Feed) -> dict[str, Any]:
    """What must be the same for a bookmark to mean the same samples."""
    split = feed.rule.kind == "split"
    batch_size = feed.global_batch_size() if isinstance(feed, SampledFeed) else None
    return {"steps": feed.steps, "global_batch_size": batch_size, "ranks": None if split else feed.rule.size}


def _show(loaders: list[dict[str, Any]]) -> str:
    return " and ".join(
        ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in each.items() if v is not None) for each in loaders
    )
