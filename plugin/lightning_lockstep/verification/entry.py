"""`verify` itself: its arguments, and the processes that do all the work."""

import inspect
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_lockstep.adapters.namespaces import is_stand_alone, namespace_of
from lightning_lockstep.adapters.trainer.short_fit import SHORT_FIT
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.launch.pool import pool_for
from lightning_lockstep.strategies.lockstep import LockstepMixin, LockstepStrategy
from lightning_lockstep.strategies.parameter_server import ParameterServerMixin
from lightning_lockstep.verification import fits
from lightning_lockstep.verification.callbacks import Inputs
from lightning_lockstep.verification.diagnosis import Diagnosis
from lightning_lockstep.verification.trials import Runner
from lightning_lockstep.verification.verdict import Verdict, not_compared

# These override the user's arguments, so that a fit writes and shows nothing, validates once, and stops when told to.
_FIXED = {
    **SHORT_FIT,
    "barebones": False,
    "profiler": None,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": 0,
    "num_nodes": 1,
}
_MIXED = ("16", "bf16", "16-mixed", "bf16-mixed")


def verify(
    module: Any,
    train_dataloaders: Any = None,
    *,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    steps: int = 3,
    **trainer_arguments: Any,
) -> Verdict:
    """Train copies of `module` on N ranks and in one process on the same samples, and say whether and why they differ.

    It compares each update, the weights and buffers, a short validation pass and the logged values. If the real run's
    last batch would not divide evenly among the ranks, the last batch that is tried is cut to be like it.

    The copies train in other processes, so the module, the data and this process stay as they are. Dropout and
    TF32 are off.

    Args:
        module: A LightningModule, of `lightning` or of `pytorch_lightning`.
        train_dataloaders: As for `Trainer.fit`. Without this and `datamodule`, the module's own are used.
        val_dataloaders: As for `Trainer.fit`. At most three batches of each are run.
        datamodule: As for `Trainer.fit`.
        steps: The number of updates to compare, or the number of batches under manual optimization.
        **trainer_arguments: The Trainer's arguments in your real run. `devices` is 2 by default, `strategy` is
            `"lockstep"` or a `LockstepStrategy`, and `limit_val_batches=0` leaves validation out.

    Returns:
        A verdict that is true if the two agree. Print it to see each cause of a difference, with its fix.
    """
    _check(module, steps, trainer_arguments)
    strategy = _strategy(module, trainer_arguments.pop("strategy", "lockstep"))
    # A learning rate schedule may depend on the length of the run, so the user's limits stay. A callback stops the fit.
    length = {} if {"max_epochs", "max_steps"} & trainer_arguments.keys() else {"max_epochs": steps}
    accelerator = "auto" if torch.cuda.device_count() > 1 else "cpu"
    arguments = {"accelerator": accelerator, "devices": 2, **length, **trainer_arguments, **_FIXED}
    if is_mixed := str(arguments.get("precision")) in _MIXED:
        arguments["precision"] = "32-true"

    with tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True) as name:
        data = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule}
        inputs = Inputs(module, **data, steps=steps, strategy=strategy, arguments=arguments, folder=Path(name))
        with pool_for(inputs, {"module": module, **data, **arguments, "strategy": strategy}) as pool:
            size = arguments["devices"]
            if type(size) is not int or size < 1 or strategy.parallel_devices:
                (size,) = pool.run([fits.count_devices])
            if size == 1:
                return not_compared("one device is one process, so there is nothing to compare. Pass devices=2.")
            verdict = Diagnosis(Runner(pool, inputs.folder, size)).run()
    if is_mixed:
        remark = "They were compared in float32, since the rounding of 16 bits would hide real differences."
        return replace(verdict, details=[*verdict.details, remark])
    return verdict


def _check(module: Any, steps: int, arguments: dict[str, Any]) -> None:
    lightning = namespace_of(module).pl
    if not isinstance(getattr(module, "_orig_mod", module), lightning.LightningModule):
        raise ConfigurationError(f"verify needs a LightningModule, and got a {type(module).__name__}.")
    if type(steps) is not int or steps < 1:
        raise ConfigurationError(f"steps={steps!r} is not valid: use a whole number from 1 up.")
    if unknown := arguments.keys() - inspect.signature(lightning.Trainer.__init__).parameters.keys():
        raise ConfigurationError(
            f"verify passes `{min(unknown)}` on to the Trainer, which has no such argument. "
            "Options of the strategy go in strategy=LockstepStrategy(...)."
        )
    if arguments.get("num_nodes", 1) != 1:
        raise ConfigurationError("verify runs on this machine alone. Leave `num_nodes` out, and pass `devices`.")


def _strategy(module: Any, strategy: Any) -> Any:
    if strategy == "lockstep" and is_stand_alone(module):
        from lightning_lockstep import pytorch_lightning

        return pytorch_lightning.LockstepStrategy()
    if strategy == "lockstep":
        return LockstepStrategy()
    if not isinstance(strategy, LockstepMixin) or isinstance(strategy, ParameterServerMixin):
        shown = repr(strategy) if isinstance(strategy, str) else type(strategy).__name__
        raise ConfigurationError(f"verify cannot try strategy={shown}. Pass 'lockstep' or a LockstepStrategy.")
    if is_stand_alone(strategy) != is_stand_alone(module):
        raise ConfigurationError(f"The module and the strategy are of different namespaces: {strategy!r}.")
    return strategy
