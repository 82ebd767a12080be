"""What Lockstep adds to Lightning's checkpoint, and changes in it, so that it stands for one point of the fit."""

from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_lockstep.adapters.checkpoints import averaging
from lightning_lockstep.adapters.checkpoints.entry import KEY, Entry


@dataclass
class Amendment:
    """It is plain data, so it outlasts the fit, for a checkpoint that the user saves afterwards."""

    entry: Entry
    loops: dict[str, Any] = field(default_factory=dict)  # parts of the fit loop's state, by Lightning's names
    epoch: int | None = None
    counts_update: bool = False  # Lightning has yet to count the latest one.
    is_average_swapped: bool = False
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    optimizer_groups: list[list[dict[str, Any]]] = field(default_factory=list)
    callback_states: dict[str, Any] = field(default_factory=dict)

    def apply_to(self, checkpoint: dict[str, Any]) -> None:
        """This changes nothing that the running fit uses."""
        checkpoint[KEY] = self.entry
        if self.is_average_swapped:
            averaging.swap_back(checkpoint)
        if self.tensors and "state_dict" in checkpoint:
            weights = averaging.trained_weights(checkpoint)
            weights.update({name: tensor.clone() for name, tensor in self.tensors.items() if name in weights})
        for state, groups in zip(checkpoint.get("optimizer_states", ()), self.optimizer_groups, strict=False):
            for saved, group in zip(state.get("param_groups", ()), groups, strict=False):
                saved.update(group)
        checkpoint.get("callbacks", {}).update(self.callback_states)
        if (loop := checkpoint.get("loops", {}).get("fit_loop")) is None:
            return
        loop.update(self.loops)
        if self.epoch is not None:
            checkpoint["epoch"] = self.epoch
        if self.counts_update:
            checkpoint["global_step"] += 1
            for tracker in loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"].values():
                tracker["completed"] += 1
