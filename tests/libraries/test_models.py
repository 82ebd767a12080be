"""Each library of models on two ranks, against one process at twice the batch size."""

from functools import cache, partial

import pytest
import torch
from lightning.pytorch.strategies import StrategyRegistry
from pytorch_lightning.strategies import StrategyRegistry as StandAloneRegistry

from lightning_lockstep import LockstepStrategy, LockstepWarning, pytorch_lightning
from tests.launch.jobs import run_python
from tests.libraries.models import LIBRARIES, job

UNSHUFFLED_SPLIT = {"shuffle_set_split": False}  # `scvi.settings.seed` does not reach a notebook's other ranks


@cache
def alone(library, **options):
    return job(library).run(1, **options)


def assert_same(result, expected):
    """Most of these libraries compute in float32."""
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_script_gives_one_processs_results_on_both_ranks(tmp_path, library):
    code, output = run_python(tmp_path, "-m", "tests.libraries.script", library)
    if code or "Lockstep: 2 ranks" not in output:
        pytest.fail(output)
    for rank in (0, 1):
        assert_same(torch.load(tmp_path / f"rank{rank}.pt"), alone(library))


@pytest.mark.parametrize("library", LIBRARIES)
def test_so_does_a_notebook(library):
    """Under pytest, as in a notebook, the other rank gets each Trainer call by pickle."""
    options = UNSHUFFLED_SPLIT if library == "scvi" else {}
    assert_same(job(library).run(2, **options), alone(library, **options))


def test_neuralforecast_on_series_of_unequal_lengths_with_a_loss_weight():
    library = job("neuralforecast")
    StandAloneRegistry.register("lockstep_points", pytorch_lightning.LockstepStrategy, loss_weight=library.points)
    assert_same(library.run(2, "lockstep_points", equal_lengths=False), alone("neuralforecast", equal_lengths=False))


def test_neuralforecasts_multivariate_models_forecast_each_series_once():
    library = job("neuralforecast")
    loss_weight = partial(library.points, multivariate=True)
    StandAloneRegistry.register("lockstep_windows", pytorch_lightning.LockstepStrategy, loss_weight=loss_weight)
    assert_same(library.run(2, "lockstep_windows", multivariate=True), alone("neuralforecast", multivariate=True))


def test_neuralforecast_validates_a_single_series_with_padding():
    StandAloneRegistry.register("lockstep_pad", pytorch_lightning.LockstepStrategy, last_batch="pad")
    assert_same(job("neuralforecast").run(2, "lockstep_pad", count=1), alone("neuralforecast", count=1))


def test_scvi_with_a_strategy_object_gets_a_notice_whose_fix_works():
    with pytest.warns(LockstepWarning, match="scvi's BatchDistributedSampler shards the data by itself"):
        job("scvi").run(2, LockstepStrategy(), **UNSHUFFLED_SPLIT)
    StrategyRegistry.register("lockstep_quiet", LockstepStrategy, unused_parameters="ignore")
    assert_same(job("scvi").run(2, "lockstep_quiet", **UNSHUFFLED_SPLIT), alone("scvi", **UNSHUFFLED_SPLIT))
