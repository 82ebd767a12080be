"""The checkpoint's `lockstep` entry. docs/formats.md lists the fields, whose names stored checkpoints fix."""

from typing import Any, TypedDict

import torch

from lightning_lockstep.adapters.checkpoints.cut import BeforeCut
from lightning_lockstep.adapters.checkpoints.reloads import Load
from lightning_lockstep.adapters.checkpoints.settings import SavedSettings
from lightning_lockstep.adapters.checkpoints.unapplied import SavedWindow
from lightning_lockstep.data.random_streams import OwnStream
from lightning_lockstep.data.randomness import RandomState
from lightning_lockstep.data.readers import LoaderState
from lightning_lockstep.data.stateful_source import Place
from lightning_lockstep.data.structures import leaves
from lightning_lockstep.metrics.metric_states import MetricState

KEY = "lockstep"
FORMAT = 3

_PLAIN = (bool, int, float, str, bytes)

Bookmarks = list[LoaderState | None]  # one for each training loader, or None for one that has ended


class RankLoaders(TypedDict):
    """For each loader, the states of its generators and whether it has run, and the place of a stateful stream."""

    train: list[tuple[list[Any], bool]]
    validation: list[tuple[list[Any], bool]]
    streams: list[Place | None]


class LastBatch(TypedDict):
    """For the calls of `on_train_batch_end` that are still to come. The batch is loaded again from `bookmarks`."""

    bookmarks: Bookmarks | None
    outputs: Any


class RankEntry(RankLoaders):
    random: RandomState
    own_random: OwnStream | None
    random_at_start: tuple[RandomState, OwnStream | None] | None
    bookmarks: Bookmarks | None
    last_batch: LastBatch | None
    logged: dict[str, Any]
    metrics: dict[str, MetricState]
    settings: SavedSettings


class Entry(TypedDict):
    format: int
    world_size: int
    point: str
    to_come: list[str] | None
    batches_done: int
    is_cut_short: bool
    should_stop: bool
    loaders: list[dict[str, Any]]
    loads: dict[str, Load]
    before_cut: BeforeCut | None
    stopped_by: list[str]
    extremes: dict[str, dict[str, torch.Tensor]]
    ranks: list[RankEntry]
    window: SavedWindow | None
    callback_metrics: dict[str, torch.Tensor]
    step_logs: dict[str, torch.Tensor]
    logging_hook: str | None
    validation_batches: dict[int, int]
    padded_steps: list[str]
    unbalanced_steps: list[str]
    shortfalls: list[str]


def storable(value: Any) -> Any:
    """A copy on the CPU that loads with `weights_only=True`. None takes the place of any other kind of object."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items() if type(key) in (str, int)}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(storable, value))
    return value if type(value) in _PLAIN else None


def is_storable(value: Any) -> bool:
    return all(leaf is None or type(leaf) in _PLAIN or isinstance(leaf, torch.Tensor) for leaf in leaves(value))
