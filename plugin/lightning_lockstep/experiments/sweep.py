"""Many jobs and then their report: at the end of `lockstep -m`, or from Python."""

import itertools
import logging
import os
import sys
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, open_dict
from typing_extensions import override

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.experiments import masking, report
from lightning_lockstep.experiments.failures import reason
from lightning_lockstep.experiments.job import Job, mask_stored_job
from lightning_lockstep.experiments.result import FILE, Result
from lightning_lockstep.experiments.run import run_job
from lightning_lockstep.experiments.worker import in_worker, time_largest_batches


def compare(*overrides: str, folder: str | Path) -> report.Comparison:
    """Do what `lockstep -m OVERRIDES` does, in this process, and return the comparison that is written to `folder`."""
    with initialize_config_module("lightning_lockstep.conf", version_base="1.3"):
        fixed = [text for text in overrides if len(_choices(text)) == 1]
        # An experiment's file may hold a sweep of its own. The caller's overrides win over it.
        from_file = compose("config", fixed, return_hydra_config=True).hydra.sweeper.params or {}
        swept = {text.partition("=")[0]: text for text in [*(f"{k}={v}" for k, v in from_file.items()), *overrides]}
        configs = [
            compose("config", list(choice), return_hydra_config=True)
            for choice in itertools.product(*map(_choices, swept.values()))
        ]
    folders = [Path(folder, str(number)) for number in range(len(configs))]
    for config, job_folder in zip(configs, folders, strict=True):
        with open_dict(config):
            hydra = config.pop("hydra")
        if isinstance(config.strategy, DictConfig):  # The job refuses anything else.
            _use_fresh_ranks(config.strategy)
        run_in_sweep(config, hydra, job_folder)
    comparison = _compare(Path(folder), folders)
    report.write(comparison, folder)
    return comparison


def run_in_sweep(config: DictConfig, hydra: Any, folder: Path) -> Result:
    """Run one job of many. Its failure is a row of the report, and must not keep the others from running."""
    try:
        return run_job(config, hydra, folder, in_sweep=True)
    except Exception as error:
        print(f"This job failed: {reason(error)}", file=sys.stderr)
        return Result.read(folder)


class ReportCallback(Callback):
    """Prints and writes the comparison when a Hydra sweep ends, and exits with 1 if a job failed."""

    @override
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Mask the secrets in the overrides that Hydra's launcher lists, on the terminal and in its log."""
        launcher = config.hydra.launcher._target_.rpartition(".")[0]
        logging.getLogger(launcher).addFilter(masking.mask_record)

    @override
    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        # The sweeper saves this file before its first job. Older results are from another sweep in the same folder.
        marker = folder / "multirun.yaml"
        start_ns = marker.stat().st_mtime_ns if marker.exists() else 0
        try:
            ours = [job for job in report.job_folders(folder) if (job / FILE).stat().st_mtime_ns >= start_ns]
            comparison = _compare(folder, ours)
            report.publish(comparison, folder)
        except (LockstepError, OSError) as error:  # Hydra would turn these into a warning and exit with 0
            sys.exit(f"The report could not be made: {error}")
        if any(row.result.error for row in comparison.rows):
            sys.exit(1)


def _use_fresh_ranks(strategy: DictConfig) -> None:
    """Outside Hydra's own sweep, "auto" would have each rank run the calling script again, with all its jobs."""
    if strategy.get("start_method") == "auto" and strategy.get("_target_", "").startswith("lightning_lockstep."):
        strategy.start_method = "spawn"


def _compare(folder: Path, job_folders: list[Path]) -> report.Comparison:
    jobs = [Job.read(job) for job in job_folders if Result.read(job).error is None]
    try:
        _simulate_memory(jobs)
        time_largest_batches(jobs)
    finally:
        for job_folder in job_folders:
            mask_stored_job(job_folder)
    return report.load(folder, job_folders)


def _simulate_memory(jobs: list[Job]) -> None:
    jobs = [job for job in jobs if job.hardware != "cuda" and (job.needs_memory or job.config["simulate_memory"])]
    if not jobs:
        return
    print("Measuring memory on simulated devices", flush=True)
    if os.getcwd() not in sys.path:  # a launcher may have run the jobs in other processes
        sys.path.append(os.getcwd())
    if not (exit_code := in_worker("memory", jobs)):
        return
    for job in jobs:
        result = Result.read(job.folder)
        if result.error is None and (result.peak_bytes is None or job.needs_memory):
            message = f"The process that simulates memory ended with code {exit_code}."
            if job.needs_memory:
                result.error = message
            else:
                result.notes.append(message)
            result.write(job.folder)


def _choices(text: str) -> list[str]:
    """Expand an override such as `a=1,2` into `a=1` and `a=2`."""
    parsed = OverridesParser.create().parse_override(text)
    if not parsed.is_sweep_override():
        return [text]
    return [f"{parsed.get_key_element()}={value}" for value in parsed.sweep_iterator(Transformer.str)]
