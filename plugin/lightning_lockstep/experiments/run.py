"""Running one job, so that its folder holds a result however it ends."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lightning_lockstep import LockstepStrategy, verify
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.experiments.build import build_data, build_model
from lightning_lockstep.experiments.failures import record_failure
from lightning_lockstep.experiments.job import Job, is_first_rank, mask_stored_job, task_overrides
from lightning_lockstep.experiments.masking import remember
from lightning_lockstep.experiments.memory import Probe
from lightning_lockstep.experiments.quiet import quiet_lightning
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.train import is_lightning_ddp, train
from lightning_lockstep.experiments.worker import in_worker, time_largest_batches

_UNFINISHED = "The job has not finished: it is still running, or it was stopped or killed."
_VERIFIED_ARGUMENTS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "sync_batchnorm")

_verify_notes: dict[str, str] = {}


class WorkerError(LockstepError):
    """A job failed in another process, which has already recorded why."""


def run_job(config: DictConfig, hydra: Any, folder: Path, *, in_sweep: bool) -> Result:
    """Run the job that `config` describes. A failure is recorded in `folder` and then raised.

    In a sweep, simulating memory is left to the sweep's end, where one worker serves all the jobs.
    """
    if hydra.runtime.cwd not in sys.path:  # for a `_target_` in the user's folder, which a command does not search
        sys.path.append(hydra.runtime.cwd)
    folder.mkdir(parents=True, exist_ok=True)
    result = Result(strategy=hydra.runtime.choices.get("strategy") or "unknown", overrides=task_overrides(hydra))
    remember(result.overrides)
    try:
        job = Job.from_hydra(config, hydra, folder)
        result = job.blank_result()
        if job.needs_memory:
            Probe(job)  # refuses what it cannot measure, before the time is spent on training
        if is_first_rank():
            job.write()
            replace(result, error=_UNFINISHED).write(folder)
        verdict = [_verify(job)] if job.config.get("verify") and is_first_rank() else []
        result = _from_worker("train", job) if in_sweep and is_lightning_ddp(job) else train(job)
        if is_first_rank():
            result.notes += verdict
            result.write(folder)
            if job.needs_memory and (not in_sweep or job.hardware == "cuda"):
                result = _from_worker("memory", job)
            if result.largest_batch and not in_sweep:
                time_largest_batches([job])
                result = Result.read(folder)
    except WorkerError:
        raise
    except Exception as error:
        record_failure(result, folder, error)
        raise
    finally:
        if is_first_rank() and not in_sweep:
            mask_stored_job(folder)
    return result.masked()


def _verify(job: Job) -> str:
    """Run `verify`, and return its verdict as a note. Jobs share one if their module, data and Trainer are alike."""
    arguments = {key: value for key, value in job.config["trainer"].items() if key in _VERIFIED_ARGUMENTS}
    # Floats are left out, so that a sweep over the learning rate, say, is verified only once.
    model = {key: value for key, value in job.config["model"].items() if not isinstance(value, float)}
    if (key := repr((model, job.config["data"], arguments))) not in _verify_notes:
        data = build_data(job, job.config["batch_size"])
        place = {"accelerator": "cuda" if job.hardware == "cuda" else "cpu", "devices": max(2, job.config["replicas"])}
        strategy = LockstepStrategy(split_batches=True)
        with quiet_lightning():
            verdict = verify(build_model(job, data), datamodule=data, strategy=strategy, **place, **arguments)
        print(f"verify: {verdict}", flush=True)
        _verify_notes[key] = f"verify: {' '.join(str(verdict).split())}"
    return _verify_notes[key]


def _from_worker(task: str, job: Job) -> Result:
    exit_code = in_worker(task, [job])
    result = Result.read(job.folder)
    if result.error not in (None, _UNFINISHED):
        raise WorkerError(result.error)
    if exit_code:
        raise LockstepError(f"The job's process ended with code {exit_code}. What it printed above may say why.")
    return result
