"""Each library of models on two ranks, against one process at twice the batch size."""

from functools import cache

import pytest
import torch
from lightning.pytorch.strategies import StrategyRegistry
from pytorch_lightning.strategies import StrategyRegistry as StandAloneRegistry

from lightning_lockstep import LockstepStrategy, LockstepWarning, pytorch_lightning
from tests.launch.jobs import run_python
from tests.libraries.models import LIBRARIES, QUIET, devices, job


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
    assert_same(job(library).run(2), alone(library))


def test_neuralforecast_on_series_of_unequal_lengths_with_a_loss_weight():
    library = job("neuralforecast")
    StandAloneRegistry.register("lockstep_points", pytorch_lightning.LockstepStrategy, loss_weight=library.points)
    assert_same(library.run(2, "lockstep_points", equal_lengths=False), alone("neuralforecast", equal_lengths=False))


def test_neuralforecasts_multivariate_models_forecast_each_series_once():
    """The library gives each rank every second window. This length makes their number even."""
    options = {"multivariate": True, "length": 17}
    assert_same(job("neuralforecast").run(2, **options), alone("neuralforecast", **options))


def test_neuralforecast_validates_a_single_series_with_padding():
    StandAloneRegistry.register("lockstep_pad", pytorch_lightning.LockstepStrategy, last_batch="pad")
    assert_same(job("neuralforecast").run(2, "lockstep_pad", count=1), alone("neuralforecast", count=1))


def test_scvi_with_a_strategy_object_gets_a_notice_whose_fix_works():
    with pytest.warns(LockstepWarning, match="scvi's BatchDistributedSampler shards the data by itself"):
        job("scvi").run(2, LockstepStrategy())
    StrategyRegistry.register("lockstep_quiet", LockstepStrategy, unused_parameters="ignore")
    assert_same(job("scvi").run(2, "lockstep_quiet"), alone("scvi"))


def test_pytorch_forecastings_predict_on_two_ranks_gets_a_notice():
    (model, _), (_, series) = job("pytorch_forecasting").parts(), job("pytorch_forecasting").datasets()
    with pytest.warns(LockstepWarning, match="PredictCallback._output has collected only this rank's predictions"):
        assert len(model.predict(series, trainer_kwargs={**QUIET, **devices(2, "lockstep")})) == 4
