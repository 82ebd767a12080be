"""Reading what a `training_step` has returned."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.gradients.weighting import read_weight


def loss_and_weight(context: Context, output: Any, batch: Any) -> tuple[torch.Tensor | None, Any]:
    """The weight is the output's `"weight"`, or else what the option `loss_weight` makes of the batch, or None."""
    loss, weight = (output["loss"], output.get("weight")) if isinstance(output, Mapping) else (output, None)
    if weight is None and loss is not None and (loss_weight := context.options.loss_weight) is not None:
        weight = read_weight(loss_weight(batch), context.engine.divisors.stay_on_device, is_from_option=True)
    return loss, weight
