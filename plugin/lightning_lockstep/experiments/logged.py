"""The values that a job's module logs, and the one by which jobs are ranked."""

import re
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_lockstep.experiments.result import Result

_MORE_IS_BETTER = re.compile(
    r"acc|auc|auroc|f1|iou|dice|precision|recall|bleu|r2|score|reward|psnr|ssim", re.IGNORECASE
)


class Logged(Callback):
    """`curves` has pairs of a step and a value, from each validation and epoch that changed the value."""

    def __init__(self) -> None:
        self.curves: dict[str, list[list[float | None]]] = {}

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._note(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer)  # the previous epoch's values are final only after all its hooks

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer)

    def _note(self, trainer: Trainer) -> None:
        for name, value in trainer.callback_metrics.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                curve = self.curves.setdefault(name, [])
                if curve and curve[-1][0] == trainer.global_step:
                    curve.pop()
                if not curve or curve[-1][1] != value.item():
                    curve.append([trainer.global_step, value.item()])


def choose_monitor(result: Result, config: dict[str, Any], trainer: Any) -> None:
    """Set the metric by which jobs are ranked.

    It is the config's `monitor`, or else that of a checkpoint or of early stopping, or else a guess from the names.
    """
    watchers = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
    modes = {each.monitor: each.mode for each in watchers if getattr(each, "monitor", None) in result.metrics}
    wanted = config.get("monitor")
    if wanted is not None and wanted not in result.metrics:
        result.notes.append(f"monitor={wanted} has no effect, since the module logs only {sorted(result.metrics)}.")
    held_out = [name for name in result.metrics if re.search(r"(^|[/_])(val|test)", name)]
    likely = sorted(held_out, key=lambda name: ("val" not in name, "loss" not in name))
    result.monitor = next((name for name in (wanted, *modes, *likely) if name in result.metrics), None)
    if (name := result.monitor) is not None:
        by_name = "max" if _MORE_IS_BETTER.search(name) and "loss" not in name else "min"
        result.monitor_mode = config.get("monitor_mode") or modes.get(name) or by_name
