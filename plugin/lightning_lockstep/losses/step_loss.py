"""What the engine and the adapters ask about a step's loss and its other values."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.collectives.batch import Origin
from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.records import Field, Fields, Part, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.losses.recording.recorder import Recorder
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.replay import shares
from lightning_lockstep.losses.replay.formula import Formula, formula_of
from lightning_lockstep.losses.replay.joining import GlobalValue, Joiner
from lightning_lockstep.losses.replay.pairs import as_number
from lightning_lockstep.losses.replay.values import LocalValue
from lightning_lockstep.losses.rules.tail import without_detach
from lightning_lockstep.losses.tags import Node, Opaque, Piece, Rows, Tag
from lightning_lockstep.losses.weighting import read_weight

_NAME = "the loss"


@dataclass
class LocalLoss:
    """What a step has returned on this rank. The defaults stand for a step that returned None.

    `parts` has the loss's value, or one value for each part of a batch that was split. It is empty if the loss does not
    count, as on a stand-in.
    """

    parts: list[LocalValue] = field(default_factory=list)
    tensor: Tensor | None = None
    formula: Formula | None = None
    was_returned: bool = False
    # It has or had a `tensor`. A loss with a weight of 0 gets none, since it may be NaN.
    is_differentiable: bool = False
    is_by_weight: bool = False  # The step gave a "weight" with it.
    has_extras: bool = False  # The step returned more than its loss.

    @property
    def weight(self) -> Scalar:
        weights = [part.weight for part in self.parts] or [0.0]
        return sum(weights[1:], weights[0])

    def fields(self) -> Fields:
        fields: dict[Field, Any] = {}
        for number, part in enumerate(self.parts):
            fields |= part.fields(_NAME, part=number)
        return fields

    def release_graph(self) -> None:
        """Keep the loss's numbers, but nothing that holds its autograd graph in memory."""
        self.tensor = None
        self.formula = None


class StepLosses:
    """Reads a step's values, joins them with the other ranks', and makes this rank's share of the loss.

    On a single rank that never splits a batch, every value is one process's already, so nothing is recorded.
    """

    def __init__(
        self, agreement: Agreement, notices: Notices, may_split: bool, has_all_reduced: Callable[[], bool]
    ) -> None:
        world = agreement.world
        self.stay_on_device = world.defers_collectives
        self.recorder = Recorder(
            agreement.size, is_enabled=agreement.size > 1 or may_split, has_all_reduced=has_all_reduced
        )
        self._joiner = Joiner(world.device if self.stay_on_device else torch.device("cpu"))
        self._notices = notices
        self._has_all_reduced = has_all_reduced

    def read(self, loss: Tensor | None, weight: Any, plan: BatchPlan) -> LocalLoss:
        """Turn what the step returned into a `LocalLoss`.

        With a `weight`, the loss is taken for a mean over that many units. Otherwise its tail says how it is joined.
        """
        if loss is None:
            return LocalLoss()
        local = LocalLoss(was_returned=True, is_by_weight=weight is not None)
        units = plan.count if weight is None else read_weight(weight, self.stay_on_device)
        if weight is not None and not all(part.is_proportional_to(plan) for part in plan.parts):
            self._notices.once(
                "proportions",
                "In a step that combines several loaders, the ranks' shares differ by loader. One weight cannot stand "
                "for them all, so the gradient may not be one process's. Leave out the weight, and each term of the "
                "loss counts by its own divisor.",
            )
        if weight is not None and not isinstance(units, Tensor) and units == 0:
            return local
        local.is_differentiable = True
        local.tensor = loss
        if plan.count:
            is_one_number = loss.numel() == 1
            number = as_number(loss if is_one_number else loss.detach().mean(), self.stay_on_device)
            if weight is None and is_one_number and self.recorder.is_enabled:
                local.formula = formula_of(loss, self.recorder.tag_of(loss))
                if self._has_all_reduced():
                    self._mention_sums(local.formula)
                local.parts.append(LocalValue.of(number, units, local.formula, self.stay_on_device))
            else:
                local.parts.append(LocalValue.plain(number, units))
        return local

    def source_of(self, value: Any) -> Tag:
        """The tag of a tensor or a Python number that the step reports. A detached copy has its original's."""
        tag = self.recorder.tag_of(value)
        return without_detach(tag) if isinstance(tag, Node) else tag

    def origin_of(self, tensors: list[Tensor]) -> Origin:
        tape = self.recorder.tape
        tags = [] if tape is None else [tape.known_tag(tensor) for tensor in tensors]
        if any(isinstance(tag, Rows | Piece) for tag in tags):
            return Origin.ROWS
        if any(isinstance(tag, Node) for tag in tags):
            return Origin.REDUCED
        return Origin.OTHER if self.recorder.is_recording else Origin.UNWATCHED

    def local_value(self, number: Scalar, source: Tag, weight: Scalar) -> LocalValue:
        """The `LocalValue` of a number that is only reported, such as a logged one. `source` is from `source_of`."""
        if not isinstance(source, Node | Opaque):
            return LocalValue.plain(number, weight)
        return LocalValue.of(number, weight, formula_of(number, source), self.stay_on_device)

    def join(self, parts: Parts, total_weight: float | None) -> GlobalValue | None:
        """All ranks call this with the record that held their losses' `fields`. None if no rank had a loss.

        Pass `total_weight` if it is known on the host, so that what is computed from it needs no work on the device.
        """
        if _NAME not in parts:
            return None
        loss = self.joined(_NAME, parts[_NAME], parts)
        self.mention(loss, _NAME)
        return loss if total_weight is None else loss._replace(weight=total_weight, divisor=total_weight or 1.0)

    def joined(self, name: Hashable, rests: Sequence[Part], parts: Parts) -> GlobalValue:
        """All ranks call this for each value that any has sent. `rests` are the parts of that name."""
        return self._joiner.join(name, rests, parts)

    def mention(self, value: GlobalValue, description: str) -> None:
        """Tell the user of each term that may not be exact, unless it has come up in another value."""
        for remark in value.remarks:
            self._notices.once(remark.place or remark, remark.message(description))

    def check_own_backward(self, plan: BatchPlan) -> None:
        """Warn if the step has called `loss.backward()` on anything but a mean over samples.

        Gradients that the step has made by itself are averaged by samples, which is right only for such a mean.
        """
        tag = None if self.recorder.tape is None else self.recorder.tape.differentiated
        if not (isinstance(tag, Node) and plan.count):
            return
        for own in formula_of(0.0, tag).terms:
            if not own.is_mean_over(plan.count):
                remark = Remark(Reason.OWN_BACKWARD, own.term.place)
                self._notices.once(Reason.OWN_BACKWARD, remark.message(_NAME))

    def share_of(self, local: LocalLoss, joined: GlobalValue, divisor: Scalar, ranks: float) -> Tensor:
        """The tensor to differentiate. A loss that has a weight is divided by `divisor`."""
        assert local.tensor is not None
        whole = like(local.tensor, joined.value)
        if local.formula is None:
            return shares.scaled(local.tensor, whole, local.weight * ranks / divisor)
        share = shares.share_of(local.formula, whole, joined, local.weight, ranks)
        return shares.scaled(local.tensor, whole, 0.0) if share is None else share

    def _mention_sums(self, formula: Formula) -> None:
        """Warn of a loss that is a plain sum, in a run that all-reduces a count.

        Such code may scale the gradients by that count and the world size afterwards, where nothing can follow it.
        """
        for own in formula.terms:
            is_product = all(each.function[1] in ("mul", "to") for each in own.term.instructions)
            has_sum = any(leaf.holds_sum for leaf in own.leaves)
            if has_sum and is_product and own.coefficient == 1 and not (formula.has_world_size or own.has_count):
                self._notices.once(Reason.SUMMED, Remark(Reason.SUMMED, own.term.place).message(_NAME))


def like(loss: Tensor, value: Scalar) -> Tensor:
    """`value` with the dtype and the device of `loss`, and with its shape if that has one element."""
    shape = loss.shape if loss.numel() == 1 else ()
    return value.to(loss, copy=True).reshape(shape) if isinstance(value, Tensor) else loss.new_full(shape, value)
