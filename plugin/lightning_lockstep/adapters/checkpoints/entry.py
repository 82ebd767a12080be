"""What a checkpoint needs, beyond Lightning's own, for a resumed run to end where an unbroken one does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from lightning_lockstep.adapters.checkpoints import logged_totals
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader, Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data.random_streams import OwnStream
from lightning_lockstep.data.readers import Reader
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.data.stateful_source import Place
from lightning_lockstep.data.stream_reader import StreamReader
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients.accumulated import mean_gradients

KEY = "lockstep"
FORMAT = 3


class RemoteGradients(Protocol):
    """Half-accumulated gradients that are held outside the ranks. All ranks call these."""

    def save_gradients(self) -> dict[str, torch.Tensor]: ...

    def restore_gradients(self, gradients: dict[str, torch.Tensor]) -> None: ...


def read_entry(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's entry in the present format."""
    state = checkpoint.get(KEY)
    found = state.get("format") if isinstance(state, dict) else state
    if state is not None and (not isinstance(state, dict) or found not in (1, 2, FORMAT)):
        raise ConfigurationError(
            f"The checkpoint's '{KEY}' entry has format {found!r}, and this version reads formats 1 to {FORMAT}. "
            "Upgrade lightning-lockstep, or delete the entry to resume as from any Lightning checkpoint."
        )
    if state is not None and state["format"] == 1:
        state = _from_format_1(state)
    if state is not None and state["format"] == 2:
        state = _from_format_2(state)
    return state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    def with_place(loader_state: dict[str, Any] | None) -> dict[str, Any] | None:
        if loader_state is None or loader_state.get("loader") is None:
            return loader_state
        return {
            **loader_state,
            "loader": Place(state=loader_state["loader"], batches=loader_state["position"], reads=[0]),
        }

    ranks = [
        {**rank, "streams": [], "bookmarks": rank["bookmarks"] and list(map(with_place, rank["bookmarks"]))}
        for rank in state["ranks"]
    ]
    return {**state, "format": 2, "padded_steps": [], "ranks": ranks}


def _from_format_2(state: dict[str, Any]) -> dict[str, Any]:
    """There each rank had one random state. It becomes the rank's own stream, and rank 0's the common one too."""
    logged = logged_totals.from_format_2([rank["logged"] for rank in state["ranks"]])
    is_split = state["world_size"] > 1
    ranks = [
        {**rank, "logged": totals, "own_random": OwnStream(state=rank["random"], tags=None) if is_split else None}
        for rank, totals in zip(state["ranks"], logged, strict=True)
    ]
    return {**state, "format": FORMAT, "unbalanced_steps": [], "ranks": ranks}


class CheckpointEntry:
    """Takes down where a fit is. docs/checkpoints.md lists the fields, whose names stored checkpoints fix."""

    def __init__(
        self, context: Context, metrics: Metrics, not_yet_resumed: Callable[[], dict[str, Any] | None]
    ) -> None:
        """`not_yet_resumed` gives the entry that the fit has loaded, until the fit has been put back there."""
        self._context = context
        self._metrics = metrics
        self._fit = context.trainer.fit_loop
        self.remote: RemoteGradients | None = None
        self._not_yet_resumed = not_yet_resumed
        self._before_fit: dict[str, Any] | None = None
        self._before_validation: dict[str, Any] | None = None
        self._steps: list[Fetched] = []
        self._step_number = -1
        # The loaders' states that this fit resumed from, until its first batch.
        self._resumed_from: list[Any] | None = None

    def begin_fit(self) -> None:
        self._before_fit = _random_states(self._context)

    def note(self, steps: list[Fetched]) -> None:
        """`steps` has, or will have, what the batch that begins now fetches."""
        self._steps = steps
        self._step_number = self._fit.epoch_loop.batch_progress.current.processed
        self._resumed_from = None

    def start_epoch(self, resumed_from: list[Any] | None) -> None:
        self._steps = []
        self._resumed_from = resumed_from

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A checkpoint from within a validation resumes at its start."""
        if not self._context.trainer.sanity_checking:
            self._before_validation = _random_states(self._context)
        yield
        self._before_validation = None

    def finish_validation(self) -> None:
        """Its epoch-end hooks have run, so a checkpoint from now on resumes after it."""
        self._before_validation = None

    def state(self, together: bool) -> dict[str, Any]:
        """With `together`, all ranks call this. Without, it lacks what only the other ranks know."""
        if (loaded := self._not_yet_resumed()) is not None:
            return loaded
        context, fit = self._context, self._fit
        agreement, progress = context.agreement, fit.epoch_loop.batch_progress
        earlier = self._before_validation if progress.total.processed else self._before_fit
        mine = {**(earlier or _random_states(context)), "bookmarks": self.loader_states()}
        mine["streams"] = [reader.place if isinstance(reader, StreamReader) else None for reader in readers_of(fit)]
        mine["logged"] = logged_totals.take_totals(fit.epoch_loop._results, self._metrics)
        collectives = context.engine.collectives
        just_trained = progress.current.processed > progress.current.completed
        state = {
            "format": FORMAT,
            "world_size": agreement.size,
            "ranks": agreement.gather_objects("save_checkpoint", mine) if together else [mine],
            "batches_done": progress.current.processed,
            "loaders": [describe_batches(reader) for reader in readers_of(fit)],
            "validation_due": self._before_validation is not None
            or (just_trained and fit.epoch_loop.validation_is_due()),
            "callback_metrics": {
                k: v.detach().cpu()
                for k, v in context.trainer._logger_connector._callback_metrics.items()
                if hasattr(v, "detach")
            },
            "padded_steps": [stage.value for stage in Stage if collectives.wants_padding(stage)],
            "unbalanced_steps": [stage.value for stage in Stage if collectives.needs_equal_batches(stage)],
            "window": None,
        }
        if together and context.module.automatic_optimization and self._is_mid_window():
            state["window"] = self._window()
        return state

    def present_state(self) -> dict[str, Any]:
        """This rank's generators, and its loaders' places."""
        return {**_random_states(self._context), "bookmarks": self.loader_states()}

    def _is_mid_window(self) -> bool:
        progress = self._fit.epoch_loop.batch_progress.current
        if progress.ready > progress.started:  # Lightning's answer would be about the batch that is about to run
            return bool(progress.processed % self._context.trainer.accumulate_grad_batches)
        return bool(progress.processed and self._fit._should_accumulate())

    def loader_states(self) -> list[Any] | None:
        progress = self._fit.epoch_loop.batch_progress.current
        is_under_way = self._step_number == progress.processed
        if not self._steps:
            return self._resumed_from
        return [item and (item.before if is_under_way else item.after) for item in self._steps[-1].items]

    def _window(self) -> dict[str, Any]:
        """The gradients accumulated so far. Only the ranks' mean is saved, since it gives the same update."""
        engine, window = self._context.engine, self._context.engine.window
        gradients = self.remote.save_gradients() if self.remote else {}
        for name, mean in mean_gradients(engine.agreement, engine.replica.reducer.arrivals, "save_checkpoint").items():
            gradients[name] = gradients[name] + mean if name in gradients else mean
        totals = {"by_weight": window.by_weight, "first": float(window.first), "total": float(window.total)}
        return {**totals, "gradients": gradients}


def readers_of(loop: Any) -> list[Reader]:
    loader = loop._combined_loader
    return loader._readers or [] if isinstance(loader, CombinedReader) else []


def _random_states(context: Context) -> dict[str, Any]:
    fit, readers = context.trainer.fit_loop, readers_of(context.trainer.fit_loop)
    common, own = context.engine.random.capture()
    # A batch that was read ahead will be loaded again, so the state from before that counts.
    earlier = [reader.random_state_before_read_ahead for reader in readers]
    if before_loading := next(filter(None, earlier), None):
        if own is None:
            common = before_loading
        else:
            own["state"] = before_loading
    return {
        "random": common,
        "own_random": own,
        "train": [(state or reader.capture(), reader.has_run) for state, reader in zip(earlier, readers, strict=True)],
        "validation": [(reader.capture(), reader.has_run) for reader in readers_of(fit.epoch_loop.val_loop)],
    }


def describe_batches(reader: Reader) -> dict[str, Any]:
    """What must be the same for a loader's state to mean the same samples."""
    split = reader.rule.kind == "split"
    batch_size = reader.global_batch_size() if isinstance(reader, SamplerReader) else None
    return {"steps": reader.steps, "global_batch_size": batch_size, "ranks": None if split else reader.rule.size}
