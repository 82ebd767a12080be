"""Composing and running single jobs in this process."""

from hydra import compose, initialize_config_module
from omegaconf import open_dict

from lightning_lockstep.experiments.run import run_job
from tests.experiments import own

QUICK = ("strategy=single", "hardware=cpu", "trainer.max_epochs=1", "trainer.enable_progress_bar=false")
OWN_MODEL = f"model._target_={own.__name__}.Regression"
OWN_DATA = f"data._target_={own.__name__}.Points"


def configure(*overrides, config_name="config"):
    with initialize_config_module("lightning_lockstep.conf", version_base="1.3"):
        config = compose(config_name, list(overrides), return_hydra_config=True)
    with open_dict(config):
        return config, config.pop("hydra")


def run(folder, *overrides):
    return run_job(*configure(*QUICK, *overrides), folder, in_sweep=False)
