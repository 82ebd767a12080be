"""What a checkpoint needs, beyond Lightning's own, for a resumed run to end where an unbroken one does."""

from collections.abc import Callable
from typing import Any

from lightning_lockstep.adapters.trainer.automatic import AutomaticSteps
from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.combined import CombinedReader
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data import randomness
from lightning_lockstep.data.readers import Reader
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients.reducer import Reducer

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
        mine["logged"] = self._batches.logs.epoch_of(fit.epoch_loop._results).totals()
        just_trained = progress.current.processed > progress.current.completed
        state = {
            "format": FORMAT,
            "world_size": agreement.size,
            "ranks": agreement.gather_objects("save_checkpoint", mine) if together else [mine],
            "batches_done": progress.current.processed,
            "loaders": [describe(feed) for feed in feeds_of(fit)],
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


def feeds_of(loop: Any) -> list[Reader]:
    loader = loop._combined_loader
    return loader._feeds or [] if isinstance(loader, CombinedReader) else []


def _random_states(context: Context) -> dict[str, Any]:
    fit = context.trainer.fit_loop
    return {
        "random": randomness.capture(context.agreement.world.device),
        "train": [(feed.capture(), feed.has_run) for feed in feeds_of(fit)],
        "validation": [(feed.capture(), feed.has_run) for feed in feeds_of(fit.epoch_loop.val_loop)],
    }


def describe(feed: Reader) -> dict[str, Any]:
    """What must be the same for a bookmark to mean the same samples."""
    split = feed.rule.kind == "split"
    batch_size = feed.global_batch_size() if isinstance(feed, SamplerReader) else None
    return {"steps": feed.steps, "global_batch_size": batch_size, "ranks": None if split else feed.rule.size}
