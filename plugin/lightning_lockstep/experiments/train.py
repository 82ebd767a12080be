"""Training and testing one job's model, in this process."""

import hashlib
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.migration import pl_legacy_patch
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_lockstep.adapters.checkpoints.damage import is_damaged
from lightning_lockstep.adapters.checkpoints.mapped_io import MappedCheckpointIO
from lightning_lockstep.errors import ConfigurationError, LockstepError, LockstepWarning, RankFailedError
from lightning_lockstep.experiments.build import (
    MEASURED_FIT,
    build_data,
    build_model,
    build_strategy,
    build_trainer,
    check_lengths,
)
from lightning_lockstep.experiments.failures import reason
from lightning_lockstep.experiments.global_batch import BatchCheck, batch_size_for_data
from lightning_lockstep.experiments.job import Job
from lightning_lockstep.experiments.logged import Logged, choose_monitor
from lightning_lockstep.experiments.masking import mask
from lightning_lockstep.experiments.measure import Meter, fill_in
from lightning_lockstep.experiments.quiet import quiet_lightning
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.sizes import format_bytes
from lightning_lockstep.experiments.step_timer import StepTimer
from lightning_lockstep.experiments.training import split_dependent_layers, training_hash
from lightning_lockstep.strategies.parameter_server import ParameterServerStrategy

_ACCURACY_NAMES = ("test_accuracy", "test_acc", "test/accuracy", "test/acc")
_FEW_STEPS = {**MEASURED_FIT, "max_steps": 7, "max_epochs": -1, "limit_train_batches": None}


def train(job: Job, tests: bool = True) -> Result:
    """Fit, then test if there is something to test with. Every rank runs this, and rank 0's result counts."""
    result = job.blank_result()
    result.notes = _unused_settings(job)
    for note in result.notes:
        warnings.warn(mask(note), LockstepWarning, stacklevel=1)
    data = build_data(job, batch_size_for_data(job))
    check_lengths(job, data)
    model = build_model(job, data)
    result.initial_weights = _fingerprint(model)

    meter = Meter(job.config["warmup_steps"])
    logged = Logged()
    batch_check = BatchCheck(job)
    step_timer = StepTimer()
    callbacks = (batch_check, meter, logged, step_timer)
    accelerator = "cuda" if job.hardware == "cuda" else "cpu"
    with quiet_lightning():
        strategy = build_strategy(job, torch.device("cuda:0" if accelerator == "cuda" else "cpu"))
        trainer = build_trainer(
            job, *callbacks, strategy=strategy, accelerator=accelerator, devices=job.devices // job.nodes
        )
        if checkpoint := job.config["ckpt_path"]:
            _refuse_damaged_checkpoint(str(checkpoint), trainer.strategy)
        with _explaining_first_batch_errors(job, meter):
            trainer.fit(model, datamodule=data, ckpt_path=job.config["ckpt_path"])
        result.test_metrics = _test(trainer, model, data) if tests else {}
    result.metric_curves = logged.curves
    result.metrics = {name: curve[-1][1] for name, curve in logged.curves.items()} | result.test_metrics
    choose_monitor(result, job.config, trainer)
    is_timed = job.hardware != "simulated"
    fill_in(result, meter.ranks, is_timed)
    if is_timed:
        step_timer.fill_in(result, strategy)
    result.notes += batch_check.notes_after_fit(result.batch_size)
    global_batch = job.config["batch_size"] if batch_check.applies else result.batch_size
    result.training_hash = training_hash(job.config, str(job.folder), global_batch)
    result.split_dependent_layers = split_dependent_layers(model, bool(job.config["trainer"].get("sync_batchnorm")))
    result.test_accuracy = next((result.test_metrics[n] for n in _ACCURACY_NAMES if n in result.test_metrics), None)
    if result.train_loss is None:  # under manual optimization a step need not return its loss
        result.train_loss = meter.logged_loss
    if isinstance(strategy, ParameterServerStrategy):
        result.notes.append(_server_note(model, strategy.remote))
    return result


def speed_at(job: Job, batch_size: int) -> float | None:
    """Time a few steps at this batch size, in samples a second. A job whose memory is simulated runs on the CPU."""
    config: dict[str, Any] = {**job.config, "batch_size": batch_size, "warmup_steps": 2, "ckpt_path": None}
    config["trainer"] = {**config["trainer"], **_FEW_STEPS}
    config["hardware"] = {"accelerator": "cuda" if job.hardware == "cuda" else "cpu"}
    if config["strategy"].get("start_method") == "auto":  # each rank would run all the worker's jobs again
        config["strategy"] = {**config["strategy"], "start_method": "spawn"}
    return train(replace(job, config=config), tests=False).samples_per_second


def is_lightning_ddp(job: Job) -> bool:
    return job.target("strategy") is DDPStrategy


def _unused_settings(job: Job) -> list[str]:
    notes = list(job.ignored.values())
    hook_applies = job.config["strategy"].get("ddp_comm_hook") and (job.hardware == "cuda" or not is_lightning_ddp(job))
    if job.config["comm_hook"]["hook"] and not hook_applies:
        notes.append(f"comm_hook has no effect under strategy={job.names['strategy']} on this hardware.")
    return notes


def _server_note(model: LightningModule, remote: list[str]) -> str:
    parameters = {parameter for name in remote for parameter in model.get_submodule(name).parameters()}
    size = format_bytes(sum(parameter.nbytes for parameter in parameters))
    return (
        f"The figures by device leave out the server, a process on the CPU. It held {' and '.join(remote)}: "
        f"{size} of weights, with their gradients and optimizer state."
    )


def _refuse_damaged_checkpoint(path: str, strategy: Strategy) -> None:
    """Raise before any rank starts. A file that is no zip archive may be in torch's old format, so try to load it."""
    is_default_reader = type(strategy.checkpoint_io) in (TorchCheckpointIO, MappedCheckpointIO)
    if not is_default_reader or type(strategy).load_checkpoint is not Strategy.load_checkpoint:
        return  # the user's own code may read any format
    if zipfile.is_zipfile(path):
        return
    try:
        with pl_legacy_patch():
            strategy.checkpoint_io.load_checkpoint(path)
    except Exception as error:
        if isinstance(error, OSError) and not is_damaged(path):  # the disk or the mount is at fault
            raise
        raise ConfigurationError(
            f"ckpt_path={path} is truncated, or is no checkpoint that Lightning can load ({type(error).__name__}). "
            "Copy it again."
        ) from error


@contextmanager
def _explaining_first_batch_errors(job: Job, meter: Meter) -> Iterator[None]:
    """A model that raises on its very first batch most likely does not fit the data, so show that batch."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, KeyError, TypeError) as error:
        is_ours = isinstance(error, LockstepError) and not isinstance(error, RankFailedError)
        if is_ours or meter.first_batch is None or meter.own.steps or isinstance(error, torch.OutOfMemoryError):
            raise
        raise ConfigurationError(
            f"model={job.names['model']} failed on its first batch of data={job.names['data']}, {meter.first_batch}, "
            f"with {reason(error).rstrip('.')}. Check that the model fits the data. "
            f"The details are in {job.folder / 'error.log'}."
        ) from error


def _test(trainer: Trainer, model: LightningModule, data: LightningDataModule) -> dict[str, float | None]:
    if not (is_overridden("test_step", model) and is_overridden("test_dataloader", data)):
        return {}
    by_loader = trainer.test(model, datamodule=data, verbose=False)
    return {name: value for metrics in by_loader for name, value in metrics.items()}


def _fingerprint(model: LightningModule) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if not torch.nn.parameter.is_lazy(parameter) and not parameter.is_meta:
            digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
