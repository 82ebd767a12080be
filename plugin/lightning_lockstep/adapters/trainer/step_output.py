"""Reading what a `training_step` has returned."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm import objects
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.rows import take_rows
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.losses.weighting import read_weight


def loss_and_weight(context: Context, output: Any, batch: Any) -> tuple[torch.Tensor | None, Any]:
    """The weight is the output's `"weight"`, or else what the option `loss_weight` makes of the batch, or None."""
    loss, weight = (output["loss"], output.get("weight")) if isinstance(output, Mapping) else (output, None)
    if weight is None and loss is not None and (loss_weight := context.options.loss_weight) is not None:
        weight = read_weight(loss_weight(batch), context.engine.losses.stay_on_device, is_from_option=True)
    return loss, weight


def empty_extras(engine: Engine, extras: dict[str, Any]) -> dict[str, Any]:
    """All ranks call this with what their step returned beside its loss.

    One without any gets those of the first rank that has some, with no samples in them.
    """
    own = {}
    for key, value in extras.items():
        try:
            own[key] = objects.pack(0 if key == "weight" else take_rows(value, engine.batch.plan.rows, []))
        except Exception:  # A value that cannot be pickled arrives as None.
            own[key] = objects.pack(None)
    first = next(filter(None, engine.agreement.exchange(Phase.TOTALS, own)))
    return {} if extras else {key: objects.unpack(value) for key, value in first.items()}
