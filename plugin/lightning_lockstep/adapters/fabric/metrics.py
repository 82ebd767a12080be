"""Which batch a Metric is being given. The user's loop does not say, and may update metrics after the batch's step.

It is taken to be the latest batch of the open loader that was read last. If the loop puts a model into evaluation mode
after the step, it is taken to be evaluating on other data, and that batch no longer applies.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torchmetrics import Metric
from typing_extensions import override

from lightning_lockstep.adapters.fabric.held_batches import HeldBatch, Pass
from lightning_lockstep.adapters.fabric.models import Models
from lightning_lockstep.adapters.metrics.padding import own_rows
from lightning_lockstep.adapters.metrics.run import RunMetrics
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.metrics import windows
from lightning_lockstep.metrics.metric_paths import metric_paths


class FabricMetrics(RunMetrics):
    """`batches` has the batch in hand, or one for each loader if several are read together."""

    def __init__(self, fabric: Any, engine: Engine, models: Models, patches: Patches) -> None:
        super().__init__(engine, patches)
        self.batches: list[HeldBatch] = []
        self._fabric = fabric
        self._models = models
        self._no_plan = BatchPlan.even(engine.agreement.size)
        self._plan = self._no_plan
        self._by_pass: dict[Pass, list[HeldBatch]] = {}  # in the order in which the passes were last read
        self._interrupted: list[HeldBatch] = []  # the batches that an evaluation on other data has interrupted
        self._after_step = Patches()
        patches.defer(self._after_step.undo)

    @property
    def needs_recording(self) -> bool:
        """Whether the loss's recorder must follow what the loop gives to Metrics, even outside a training step."""
        return bool(self.batches) and (self.means.are_in_use or bool(own_rows(self._plan)))

    @override
    def running_plan(self) -> BatchPlan:
        return self._plan

    @override
    def paths(self) -> Iterator[tuple[str, Metric]]:
        return metric_paths({"models": self._models.modules()}, barrier=self._fabric)

    def take_batch(self, held: HeldBatch, for_training: list[HeldBatch]) -> None:
        """All ranks call this as the loop fetches a batch. `for_training` are those that a backward would have."""
        self._by_pass.pop(held.origin, None)
        if held.looks_like_training:
            training = {origin: each for origin, each in self._by_pass.items() if each[-1].looks_like_training}
            self._by_pass = {**training, held.origin: for_training}
            self._after_step.undo()
            self._interrupted = []
        else:
            others = [batches[-1] for batches in self._by_pass.values() if not batches[-1].looks_like_training]
            self._by_pass[held.origin] = [*others, held]
        if 0 in held.plan.counts or held.was_sat_out:
            self.forget_computed()
        if held.origin.is_past_first_batch:
            self._count_batch()
        self._follow_latest()

    def end_step(self) -> None:
        """After a ragged step, watch for `model.eval()`, since metrics must not treat other data as that batch."""
        self._after_step.undo()
        if self._plan.is_ragged or self._plan.count == 0:
            for module in self._models.modules():
                if module.training:
                    self._after_step.wrap(module, "train", self._set_mode)

    def end_pass(self, origin: Pass) -> None:
        if self._by_pass.pop(origin, None) is self.batches:
            if origin.is_past_first_batch or origin.has_trained:
                self._count_batch()
            self._follow_latest()
        if not self._by_pass:
            self._after_step.undo()
            self._interrupted = []

    def _count_batch(self) -> None:
        """Move on to the next batch's number. The ranks match their updates by it, so a peek must not count."""
        windows.advance_time()
        self.means.next_batch()

    def _set_mode(self, train: Callable[[bool], nn.Module], mode: bool = True) -> Any:
        trained = [batches for batches in self._by_pass.values() if batches[-1].is_used]
        self._interrupted = trained[-1] if trained and not mode else []
        self._follow_latest()
        return train(mode)

    def _follow_latest(self) -> None:
        latest = next(reversed(self._by_pass.values()), [])
        self.batches = [] if latest is self._interrupted else latest
        self._plan = BatchPlan.joined([held.plan for held in self.batches]) if self.batches else self._no_plan
        self.count_own_samples(self._plan)
