"""Lightning's two callbacks that average weights, whose own checkpoints are not enough for an exact resume."""

from collections.abc import Callable
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.adapters.trainer.context import Context


class AverageSwaps:
    """`WeightAveraging` swaps the weights with their average for a validation, and saves both as it finds them."""

    def __init__(self, context: Context) -> None:
        self.is_swapped = False
        kind = getattr(context.lightning.callbacks, "WeightAveraging", ())  # It came with Lightning 2.6.
        for callback in context.trainer.callbacks:
            if isinstance(callback, kind):
                context.patches.wrap(callback, "_swap_models", self._swap)

    def _swap(self, swap: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        swap(*args, **kwargs)
        self.is_swapped = not self.is_swapped


def swap_back(checkpoint: dict[str, Any]) -> None:
    if "current_model_state" in checkpoint:
        average, trained = checkpoint["current_model_state"], checkpoint["state_dict"]
        checkpoint.update(state_dict=average, current_model_state=trained)


def trained_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("current_model_state", checkpoint["state_dict"])


def resume_stochastic_averaging(context: Context) -> None:
    """`StochasticWeightAveraging` sets itself up in `on_train_epoch_start`, which a resumed epoch does not run.

    Where it does run, the new scheduler's first step spoils the saved learning rate.
    """
    trainer, module = context.trainer, context.module
    kind = context.lightning.callbacks.StochasticWeightAveraging
    for callback in (each for each in trainer.callbacks if isinstance(each, kind)):
        # What it would have noted as its last epoch began, in which BatchNorm's statistics are taken anew.
        callback.momenta = {layer: layer.momentum for layer in module.modules() if isinstance(layer, _BatchNorm)}
        callback._accumulate_grad_batches = trainer.accumulate_grad_batches
        if (
            callback._scheduler_state is None
            or not callback.swa_start <= callback._latest_update_epoch <= callback.swa_end
        ):
            continue
        epochs, groups = trainer.fit_loop.epoch_progress.current, trainer.optimizers[0].param_groups
        epoch, saved_groups = epochs.completed, [dict(group) for group in groups]
        epochs.completed = callback._latest_update_epoch  # whose weights are in the average already
        kind.on_train_epoch_start(callback, trainer, module)
        epochs.completed = epoch
        for group, saved in zip(groups, saved_groups, strict=True):
            group.update(saved)
