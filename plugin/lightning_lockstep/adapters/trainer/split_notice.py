"""Telling the user that a rank has begun to split its batches, which rank 0 learns from the record that ends one."""

from collections.abc import Mapping

from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.records import Field, Fields, Parts

_SPLIT = Field("split", None)


class SplitNotice:
    """`most_rows` gets the size of this rank's parts for each stage in which it runs out of memory."""

    def __init__(self, context: Context, most_rows: Mapping[Stage, int]) -> None:
        self._context = context
        self._most_rows = most_rows
        self._has_told = False

    def outgoing(self) -> Fields:
        return {_SPLIT: list(self._most_rows.items())[-1]} if self._most_rows and not self._has_told else {}

    def incoming(self, parts: Parts) -> None:
        if _SPLIT.name not in parts:
            return
        context = self._context
        self._has_told = True
        first = parts[_SPLIT.name][0]
        stage, rows = first.value
        context.notices.once(
            "split",
            f"Rank {first.rank} ran out of memory in {stage}, and now runs its batches in parts of at most {rows} "
            "sample(s). Other ranks and stages will do the same if they need to.",
        )
        layers = context.module.modules()
        if context.trainer.state.fn == "fit" and any(isinstance(layer, _BatchNorm) for layer in layers):
            context.notices.once(
                "split batch norm",
                "In a training batch that is split, BatchNorm normalises each part by itself, so the result is "
                "not that of the whole batch. GroupNorm and LayerNorm have no such limit.",
            )
