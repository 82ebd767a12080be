"""The `lockstep` command."""

import os
import sys
import traceback
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.extra import require_extra
from lightning_lockstep.experiments.job import is_first_rank
from lightning_lockstep.experiments.masking import mask
from lightning_lockstep.job import causes


def main() -> None:
    require_extra()
    hydra.main(config_path="pkg://lightning_lockstep.conf", config_name="config", version_base="1.3")(task)()


def task(config: DictConfig) -> float | None:
    """Run one job. The final training loss is returned for Hydra's optimizing sweepers."""
    # These need the extra, so they must wait for main() to look for it.
    from lightning_lockstep.experiments.report import print_summary
    from lightning_lockstep.experiments.run import WorkerError, run_job
    from lightning_lockstep.experiments.sweep import run_in_sweep

    causes.mask_secrets_with(mask)  # A job of several ranks prints the cause of its failure as it exits.
    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    if settings.mode == RunMode.MULTIRUN:
        return run_in_sweep(config, settings, folder).train_loss
    try:
        result = run_job(config, settings, folder, in_sweep=False)
    except Exception as error:  # Hydra would print it after the overrides, secrets and all.
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        is_explained = isinstance(error, ConfigurationError | WorkerError)
        sys.exit(mask(f"Error: {error}" if is_explained else traceback.format_exc().rstrip()))
    if is_first_rank():
        print_summary(result, folder)
    return result.train_loss
