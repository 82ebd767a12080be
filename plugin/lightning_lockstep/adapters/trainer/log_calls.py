"""A call of `self.log` that is being held back, and the numbers that stand for it in a record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.records import Field, Part, Parts
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.losses.replay.pairs import pair_field, total_of
from lightning_lockstep.losses.replay.values import LocalValue, RestSpec, own_mean
from lightning_lockstep.losses.step_loss import StepLosses, like
from lightning_lockstep.metrics.metric_states import MetricState, state_field

_OWN = "a rank's own value, to be added or compared"
_SIZE = "the batch size"
_NO_VALUE = "a Metric without a value for the step"


class Settings(NamedTuple):
    """The arguments of Lightning's `log` that must be the same on all ranks, under their own names."""

    fx: str
    name: str
    prog_bar: bool
    logger: bool
    on_step: bool
    on_epoch: bool
    enable_graph: bool
    add_dataloader_idx: bool
    reduce_fx: str
    metric_attribute: str | None
    rank_zero_only: bool = False


class Key(NamedTuple):
    """Enough about a logged name for a rank that has not logged it."""

    settings: Settings
    is_double: bool = False
    is_on_cpu: bool = True
    ranks: tuple[int, ...] | None = None  # those of the `sync_dist_group`, if one was given


class CallName(NamedTuple):
    """The ranks' calls are merged by hook and name, and the first call of a name with the others' first."""

    fx: str
    name: str
    repeat: int


@dataclass
class LogCall:
    """`logged` is what Lightning would have got. `values` has its number, or one for each part of a split batch.

    `size` is the batch size that Lightning would weigh the value by in the epoch's mean. A call that `is_local` is not
    merged, and one that a stand-in made does not count at all.
    """

    key: Key
    logged: Any
    values: list[LocalValue]
    size: Any = None
    given_size: Any = None  # the user's `batch_size`
    is_synced: bool = False  # the user's `sync_dist`
    is_local: bool = False
    counts: bool = True
    state: MetricState | None = None  # of a Metric, for the batch alone
    given: Any = None  # what the user passed, to compare with the loss that the step returns

    def fields(self, name: CallName) -> dict[Field, Any]:
        key, reduction = self.key, self.key.settings.reduce_fx
        if self.state is not None:
            field, numbers = state_field(name, key, self.logged, self.state)
            return {field: numbers}
        if not self.values:
            return {Field(name, 0, (key, _NO_VALUE)): ()}
        fields: dict[Field, Any] = {}
        if reduction != "mean":
            own = reduce_values(reduction, [each.value for each in self.values])
            fields |= pair_field(name, (key, _OWN), own, 1.0, per_rank=reduction != "sum")
        for part, value in enumerate(self.values):
            if reduction == "mean" or value.terms:
                fields |= value.fields(name, key, part)
        if self.size is not None:
            fields |= pair_field(name, (key, _SIZE), 0.0, self.size)
        return fields


class Merged(NamedTuple):
    """What the ranks together have logged in one call: a number, or for a Metric perhaps the ranks' states."""

    key: Key
    value: Scalar | None
    size: Scalar | None
    states: list[Part]


def merged_call(name: CallName, parts: Parts, rank: int, losses: StepLosses) -> Merged | None:
    """Read the ranks' `LogCall.fields` off a record. None if the name was logged only in groups without this rank."""
    found, key = [], None
    for part in parts[name]:
        its_key: Key = part.field.spec[0]  # type: ignore[index]
        if its_key.ranks is None or rank in its_key.ranks:
            found.append(part)
            key = key or its_key
            if its_key.settings != key.settings:
                raise ConfigurationError(
                    f"self.log({name.name!r}, ...) has other arguments on rank {part.rank} than on rank "
                    f"{found[0].rank}. Use the same on all ranks, or different names."
                )
    if key is None:
        return None
    kinds: dict[Any, list[Part]] = {}
    for part in found:
        spec: Any = part.field.spec
        kinds.setdefault(RestSpec if type(spec) is RestSpec else spec[1], []).append(part)
    kinds.pop(_NO_VALUE, None)
    size = total_of(kinds.pop(_SIZE)).weight if _SIZE in kinds else None
    joined = losses.joined(name, kinds[RestSpec], parts) if RestSpec in kinds else None
    if _OWN in kinds:
        # A sum or a maximum that was not followed on every rank is that of the ranks' own values.
        ranks = sum(part.ranks for part in kinds[_OWN])
        followed = sum(part.ranks for part in kinds.get(RestSpec, ()) if cast(RestSpec, part.field.spec).part == 0)
        if joined is None or joined.remarks or followed < ranks:
            return Merged(key, reduce_values(key.settings.reduce_fx, [part.value[0] for part in kinds[_OWN]]), size, [])
    if joined is None:
        return Merged(key, None, size, [part for states in kinds.values() for part in states])
    losses.mention(joined, f"the value logged as {name.name!r}")
    return Merged(key, joined.value, size, [])


def reduce_values(reduction: str, values: Sequence[Scalar]) -> Scalar:
    """The largest or the least of the values, or else their sum."""
    if reduction not in ("max", "min"):
        return sum(values[1:], values[0])
    device = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    if device is None:
        numbers = np.array(values, np.float64)  # Unlike Python's `max`, NumPy's passes a NaN on.
        return float(numbers.max() if reduction == "max" else numbers.min())
    stacked = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device) for value in values])
    return stacked.max() if reduction == "max" else stacked.min()


def joined_call(calls: Sequence[LogCall], samples: Sequence[int], rows: int) -> LogCall:
    """The call that a whole batch of `rows` would have made, from those that its parts of so many `samples` made."""
    last = calls[-1]
    values = [value for call in calls for value in call.values]
    if (reduction := last.key.settings.reduce_fx) != "mean":
        own = reduce_values(reduction, [each.value for each in values])
        return replace(last, logged=like(last.logged, own), values=values)

    size = last.size
    if last.given_size is not None and _is_constant([call.given_size for call in calls], samples, rows):
        by_part = zip(values, samples, strict=True)
        values = [value._replace(weight=value.weight * count / sum(samples)) for value, count in by_part]
    elif last.given_size is not None and size is not None:
        size = sum(value.weight for value in values)
    return replace(last, logged=like(last.logged, own_mean(values)), values=values, size=size)


def _is_constant(sizes: Sequence[Any], samples: Sequence[int], rows: int) -> bool:
    """Whether `batch_size` is a setting, and no count of what each part held."""
    is_one_number = all(not isinstance(size, torch.Tensor) and size == sizes[0] for size in sizes)
    return is_one_number and list(sizes) != list(samples) and (sizes[0] in (1, rows) or len(set(samples)) > 1)
