"""Reading the entry of any release in the present format."""

from typing import Any, cast

from torch import nn
from torchmetrics import Metric

from lightning_lockstep.adapters.checkpoints import logged_totals
from lightning_lockstep.adapters.checkpoints.entry import FORMAT, KEY, Entry
from lightning_lockstep.adapters.checkpoints.metric_states import layer_path
from lightning_lockstep.adapters.checkpoints.points import Point, scheduler_name
from lightning_lockstep.data.random_streams import OwnStream
from lightning_lockstep.data.stateful_source import Place
from lightning_lockstep.errors import ConfigurationError


def read_entry(checkpoint: dict[str, Any], module: nn.Module) -> Entry | None:
    """None if it has none, or if its loops' counters have been reset or removed, as for fine-tuning."""
    state = checkpoint.get(KEY)
    if state is None:
        return None
    found = state.get("format") if isinstance(state, dict) else state
    if not isinstance(state, dict) or found not in (1, 2, FORMAT):
        raise ConfigurationError(
            f"The checkpoint's '{KEY}' entry has format {found!r}, and this version reads formats 1 to {FORMAT}. "
            "Upgrade lightning-lockstep, or delete the entry to resume as from any Lightning checkpoint."
        )
    batches = (checkpoint.get("loops") or {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    if batches is None or batches["current"]["processed"] != state["batches_done"]:
        return None
    if state["format"] == 1:
        state = _from_format_1(state)
    if state["format"] == 2:
        state = _from_format_2(state, checkpoint, module)
    return cast(Entry, state)


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """There a stateful loader's state was from after its latest batch, and between epochs only Lightning kept it."""

    def with_place(bookmark: dict[str, Any] | None) -> dict[str, Any] | None:
        if bookmark is None or bookmark.get("loader") is None:
            return bookmark
        return {**bookmark, "loader": Place(state=bookmark["loader"], batches=bookmark["position"], reads=[0])}

    ranks = []
    for rank in state["ranks"]:
        bookmarks = rank["bookmarks"] and list(map(with_place, rank["bookmarks"]))
        ranks.append({**rank, "streams": [], "bookmarks": bookmarks})
    return {**state, "format": 2, "padded_steps": [], "ranks": ranks}


def _from_format_2(state: dict[str, Any], checkpoint: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    point, is_cut_short = _point_of(state, checkpoint)
    has_run_hooks = point in (Point.BATCH_END, Point.VALIDATION_END, Point.EPOCH_END)
    plateaus = [scheduler_name(index, is_plateau=True) for index in range(len(checkpoint.get("lr_schedulers", ())))]
    logged = logged_totals.from_format_2([rank["logged"] for rank in state["ranks"]])
    ranks = [_rank_from_format_2(*pair, state, module) for pair in zip(state["ranks"], logged, strict=True)]
    is_alone = len(ranks) < state["world_size"]
    return {
        **{name: state[name] for name in ("world_size", "batches_done", "window", "callback_metrics", "padded_steps")},
        "format": FORMAT,
        "point": point.value,
        "to_come": plateaus if has_run_hooks else None,
        "is_cut_short": is_cut_short,
        "should_stop": state.get("should_stop", False),
        "loaders": state["loaders"],
        "loads": {},
        "before_cut": None,
        "stopped_by": [],
        "extremes": {},
        "ranks": ranks,
        "step_logs": {},
        "logging_hook": None,
        "validation_batches": {},
        "unbalanced_steps": [],
        "shortfalls": ["the other ranks' random states and any half-accumulated gradients"] if is_alone else [],
    }


def _point_of(state: dict[str, Any], checkpoint: dict[str, Any]) -> tuple[Point, bool]:
    """As far as Lightning's counters tell, and whether `max_steps` or `should_stop` had cut the epoch short."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, progress = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    batches = progress["total"]
    if not batches["processed"]:
        return Point.FIT_START, False
    if epochs["ready"] > epochs["started"]:
        return Point.EPOCH_START, False
    if epochs["started"] == epochs["processed"]:
        point = Point.EPOCH_END if epochs["processed"] > epochs["completed"] else Point.FINISHED
        return point, not progress["is_last_batch"] and progress["current"]["completed"] > 0
    if state["validation_due"]:
        return Point.VALIDATION, False
    if batches["ready"] > batches["processed"]:
        return Point.BATCH, False
    if batches["processed"] > batches["completed"]:
        return Point.BATCH_END, False
    # Lightning counts a step for the loggers only after its validation.
    is_counted = loop["epoch_loop.state_dict"]["_batches_that_stepped"] >= checkpoint["global_step"]
    has_validated = loop["epoch_loop.val_loop.batch_progress"]["total"]["completed"] > 0
    return Point.VALIDATION_END if has_validated and not is_counted else Point.BATCH, False


def _rank_from_format_2(
    rank: dict[str, Any], logged: dict[str, Any], state: dict[str, Any], module: nn.Module
) -> dict[str, Any]:
    """There each rank had one random state. It becomes the rank's own stream, and rank 0's the common one too."""
    own = OwnStream(state=rank["random"], tags=None) if state["world_size"] > 1 else None
    bookmarks = rank["bookmarks"] and list(map(_bookmark_from_format_2, rank["bookmarks"], state["loaders"]))
    metrics = {}
    for total in logged.values():
        if (attribute := total["arguments"]["metric_attribute"]) is not None:
            metrics.update(_states_by_path(module, attribute, total["total"]))
            total["total"] = None
    return {
        "random": rank["random"],
        "own_random": own,
        "random_at_start": (rank["random"], own),
        **{name: [(each["generators"], has_run) for each, has_run in rank[name]] for name in ("train", "validation")},
        "streams": rank["streams"],
        "bookmarks": bookmarks,
        "last_batch": None,
        "logged": logged,
        "metrics": metrics,
        "settings": {"changed": {}, "attributes": {}, "authors": {}},
    }


def _bookmark_from_format_2(bookmark: dict[str, Any] | None, loader: dict[str, Any]) -> dict[str, Any] | None:
    """It counted steps, which tell the samples only where all global batches had one size."""
    if bookmark is None:
        return None
    size = loader["global_batch_size"]
    samples = [] if size is None else [size * bookmark["position"]]
    return {"loader": None, "checksum": None, **bookmark, "start": None, "samples": samples, "is_regrouped": False}


def _states_by_path(module: nn.Module, attribute: str, states: list[Any]) -> dict[str, Any]:
    """A logged Metric's states were a list, with those of the Metrics that it wraps."""
    logged = dict(module.named_modules()).get(attribute, nn.Identity())
    paths = [path for path, layer in logged.named_modules(prefix=attribute) if isinstance(layer, Metric)]
    return {layer_path(path): state for path, state in zip(paths, states, strict=False) if state is not None}
