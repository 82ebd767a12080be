"""A new process for work that would change its own for good: `python -m ...worker train|memory|speed FOLDER...`.

Lightning's `ddp` runs the whole command again for each rank and never lets go of the process group, and simulated
devices cannot be unregistered. Jobs come in, and results go out, as files in the jobs' folders.
"""

import logging
import os
import subprocess
import sys
import threading
import traceback
import warnings
from pathlib import Path

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.failures import reason, record_failure
from lightning_lockstep.experiments.job import Job, is_first_rank, own_rank
from lightning_lockstep.experiments.masking import mask
from lightning_lockstep.experiments.memory import measure_memory
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.train import is_lightning_ddp, speed_at, train
from lightning_lockstep.job import processes

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "SLURM_NTASKS", "MASTER_ADDR", "MASTER_PORT")


def in_worker(task: str, jobs: list[Job]) -> int:
    """Have a new interpreter do `task` for each job, and return its exit code."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}
    if task != "train":  # it runs alone, even when this process is a rank
        environment = {name: value for name, value in environment.items() if name not in _RANK_VARIABLES}
    command = [sys.executable, "-P", "-m", __name__, task, *(str(job.folder) for job in jobs)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as worker:
        return worker.wait()


def time_largest_batches(jobs: list[Job]) -> None:
    """Time each job at its largest batch, if it has one. Every job under Lightning's `ddp` needs its own worker."""
    jobs = [job for job in jobs if Result.read(job.folder).largest_batch]
    together = [job for job in jobs if not is_lightning_ddp(job)]
    alone = [[job] for job in jobs if is_lightning_ddp(job)]
    for group in (together, *alone):
        if group and (exit_code := in_worker("speed", group)):
            print(f"The process that times the largest batch ended with code {exit_code}.", file=sys.stderr)


def _exit_with_caller() -> None:
    """Exit when standard input ends, which the caller holds open until either it or the worker has ended.

    The ranks of Lightning's `ddp` inherit that pipe, and so end too. The backstop could not end them, since nobody
    knows their ids once the worker is dead.
    """
    os.read(0, 1)
    processes.exit_now(1)


def _train(job: Job) -> None:
    try:
        result = train(job)
    except Exception as error:
        record_failure(job.blank_result(), job.folder, error)
        if is_first_rank():
            processes.exit_now(1)  # an orderly exit would wait for the other ranks
        if isinstance(error, ConfigurationError):  # Its text says what to do, and a traceback adds nothing.
            sys.exit(f"Error on rank {own_rank()}: {reason(error)}")
        sys.exit(mask(traceback.format_exc().rstrip()))
    if is_first_rank():
        result.write(job.folder)


def _speed(jobs: list[Job]) -> None:
    for job in jobs:
        result = Result.read(job.folder)
        size = result.largest_batch or 0
        try:
            whole_batch = size - size % job.replicas if is_lightning_ddp(job) else size
            result.largest_batch_samples_per_second = speed_at(job, whole_batch)
        except Exception as error:
            result.notes.append(f"The largest batch was not timed. {reason(error)}")
        if is_first_rank():
            result.write(job.folder)


def _memory(jobs: list[Job]) -> None:
    for job in jobs:
        result = Result.read(job.folder)
        try:
            measure_memory(job, result)
        except Exception as error:
            if job.needs_memory:
                record_failure(result, job.folder, error)
                continue
            result.notes.append(f"Memory was not simulated. {reason(error)}")
        result.write(job.folder)


def main() -> None:
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    task, *folders = sys.argv[1:]
    jobs = [Job.read(Path(folder)) for folder in folders]
    if task == "train":
        return _train(*jobs)
    # The jobs have said all this already, and the search would repeat it for every batch size.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    (_memory if task == "memory" else _speed)(jobs)


if __name__ == "__main__":
    main()
