"""Running one job, so that its folder holds a result however it ends."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.experiments.failures import record_failure
from lightning_lockstep.experiments.job import Job, is_first_rank, task_overrides
from lightning_lockstep.experiments.memory import Probe
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.train import is_lightning_ddp, train
from lightning_lockstep.experiments.worker import in_worker

_UNFINISHED = "The job has not finished: it is still running, or it was stopped or killed."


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
    try:
        job = Job.from_hydra(config, hydra, folder)
        result = job.blank_result()
        if job.needs_memory:
            Probe(job)  # refuses what it cannot measure, before the time is spent on training
        if is_first_rank():
            job.write()
            replace(result, error=_UNFINISHED).write(folder)
        result = _from_worker("train", job) if in_sweep and is_lightning_ddp(job) else train(job)
        if is_first_rank():
            result.write(folder)
            if job.needs_memory and (not in_sweep or job.hardware == "cuda"):
                result = _from_worker("memory", job)
    except WorkerError:
        raise
    except Exception as error:
        record_failure(result, folder, error)
        raise
    return result


def _from_worker(task: str, job: Job) -> Result:
    exit_code = in_worker(task, [job])
    result = Result.read(job.folder)
    if result.error not in (None, _UNFINISHED):
        raise WorkerError(result.error)
    if exit_code:
        raise LockstepError(f"The job's process ended with code {exit_code}. What it printed above may say why.")
    return result
