from functools import partial

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import MLP, MLPMultivariate
from neuralforecast.tsdataset import TimeSeriesDataset, TimeSeriesLoader

from tests.libraries.models import GLOBAL_BATCH, QUIET, devices, result, waves


def frame(count=7, length=16, equal_lengths=True):
    ids, times = np.indices((count, length))
    rows = pd.DataFrame({"unique_id": ids.ravel(), "ds": times.ravel(), "y": waves(count, length).ravel()})
    return rows if equal_lengths else rows[rows.ds >= rows.unique_id]


def network(ranks, strategy, multivariate=False):
    return (partial(MLPMultivariate, n_series=7) if multivariate else MLP)(
        alias="forecast",
        h=2,
        input_size=4,
        hidden_size=8,
        loss=MSE(),
        batch_size=GLOBAL_BATCH // ranks,
        valid_batch_size=GLOBAL_BATCH // ranks,
        windows_batch_size=None,  # or else each rank draws its own
        max_steps=6,
        val_check_steps=2,
        learning_rate=0.05,
        optimizer=torch.optim.SGD,
        **QUIET,
        **devices(ranks, strategy),
    )


def points(batch, multivariate=False, input_size=4, h=2, val_size=2):
    """The divisor of the training loss: the known points to be forecast, in windows that have any input."""
    known = batch["temporal"][:, batch["temporal_cols"].get_loc("available_mask"), :-val_size]
    windows = torch.nn.functional.pad(known, (0, h)).unfold(1, input_size + h, 1)
    if multivariate:  # every rank has all series, and the library gives it every Nth window
        windows = windows[:, torch.distributed.get_rank() :: torch.distributed.get_world_size()]
    return windows[windows[..., :input_size].any(-1)][:, input_size:].sum()


def run(ranks, strategy="lockstep", multivariate=False, **data):
    forecaster = NeuralForecast([network(ranks, strategy, multivariate)], freq=1)
    forecaster.fit(frame(**data), val_size=2)
    (model,) = forecaster.models
    return result(model, model.metrics["ptl/val_loss"], forecaster.predict()["forecast"].to_numpy())


def parts():
    dataset, *_ = TimeSeriesDataset.from_df(frame())
    return network(1, "auto"), TimeSeriesLoader(dataset, batch_size=2)
