"""A padded batch repeats samples, so its last rows are cut from whatever a Metric is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric, SumMetric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.structures import tensors_in
from lightning_lockstep.losses.recording.recorder import Recorder
from lightning_lockstep.losses.tags import Reduction, Rows, Tag
from lightning_lockstep.metrics.metric_states import SavedMetric, metrics_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def own_rows(plan: BatchPlan) -> dict[int, int]:
    """For each loader whose batch is padded on this rank, maps the padded size to the number of real samples."""
    return {part.rows: part.count for part in plan.parts or (plan,) if part.is_padded and 0 < part.count < part.rows}


class WithoutPadding:
    """Cuts the padding from the arguments of each metric that it is given by `add`, until `release`."""

    def __init__(
        self, recorder: Recorder, plan: Callable[[], BatchPlan], on_batch_state: Callable[[Metric], None]
    ) -> None:
        self._recorder = recorder
        self._plan = plan
        self._on_batch_state = on_batch_state
        self._patches = Patches()
        self._is_in_call = False

    def add(self, metric: Metric) -> None:
        if not isinstance(metric, WrapperMetric | CompositionalMetric):  # Those pass their arguments on.
            self._patches.wrap(metric, "update", partial(self._update, metric))
            self._patches.wrap(metric, "forward", partial(self._forward, metric))

    def release(self) -> None:
        self._patches.undo()

    @torch.compiler.disable
    def _update(self, metric: Metric, update: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        args, kwargs = self._cut(metric, args, kwargs) or (args, kwargs)
        with self._in_call():
            update(*args, **kwargs)

    @torch.compiler.disable
    def _forward(self, metric: Metric, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return the value of all rows, but update the metric with the real samples alone.

        The step needs the former, since the value may be a loss, and since some metrics refuse a single row.
        """
        own = self._cut(metric, args, kwargs)
        with self._in_call():
            if own is None:
                return forward(*args, **kwargs)
            with self._recorder.paused():
                before = [SavedMetric(part) for part in metrics_in(metric)]
            value = forward(*args, **kwargs)
            with self._recorder.paused():
                own_args, own_kwargs = own
                Metric.reset(metric)
                metric.update(*own_args, **own_kwargs)
                self._on_batch_state(metric)
                for saved in before:
                    saved.restore()
                metric.update(*own_args, **own_kwargs)
        metric._forward_cache = value
        return value

    @contextmanager
    def _in_call(self) -> Iterator[None]:
        """Mark a call whose arguments have been cut, so that the calls within it are not cut again."""
        before = self._is_in_call
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = before

    def _cut(self, metric: Metric, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """The arguments without their padding.

        None if there is nothing to cut, or if rows have been selected so that the repeats could be anywhere.
        """
        if self._is_in_call:
            return None
        with self._recorder.paused():
            kept = own_rows(self._plan())
            for tensor in tensors_in((args, kwargs)):
                if isinstance(tag := self._tag_of(tensor), Rows) and tag.axes:
                    if tag.real_fraction is None:
                        return None
                    length = tensor.shape[tag.axes[0]]
                    kept[length] = round(length * tag.real_fraction)
            own_args = tuple(self._own_part(metric, value, kept) for value in args)
            own_kwargs = {name: self._own_part(metric, value, kept) for name, value in kwargs.items()}
        pairs = zip((*args, *kwargs.values()), (*own_args, *own_kwargs.values()), strict=True)
        return None if all(given is own for given, own in pairs) else (own_args, own_kwargs)

    def _own_part(self, metric: Metric, value: Any, kept: dict[int, int]) -> Any:
        """One argument without its padding. If the recorder has no tag for it, only its length can tell."""
        tag = self._tag_of(value) if isinstance(value, Tensor) else None
        if isinstance(tag, Rows):
            for axis in tag.axes:
                value = value.narrow(axis, 0, kept.get(value.shape[axis], value.shape[axis]))
            return value
        if isinstance(tag, Reduction) and not isinstance(metric, MeanMetric):  # `MeanMetrics` joins those.
            return tag.value
        if isinstance(value, dict):
            return {name: self._own_part(metric, item, kept) for name, item in value.items()}
        if isinstance(metric, SumMetric) and type(value) is int:
            return self._plan().without_padding(value)
        has_length = isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
        return value[: kept[len(value)]] if tag is None and has_length and len(value) in kept else value

    def _tag_of(self, tensor: Tensor) -> Tag:
        return None if self._recorder.tape is None else self._recorder.present_tape().known_tag(tensor)
