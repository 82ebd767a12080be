import numpy as np
import torch
from darts import TimeSeries
from darts.models import NBEATSModel
from torchmetrics import MeanAbsoluteError

from tests.libraries.models import GLOBAL_BATCH, QUIET, devices, result, waves


def series():
    return [TimeSeries.from_values(values) for values in waves(7, 12)]


def forecaster(ranks, strategy):
    return NBEATSModel(
        input_chunk_length=6,
        output_chunk_length=2,
        num_stacks=2,
        num_layers=1,
        layer_widths=8,
        batch_size=GLOBAL_BATCH // ranks,
        n_epochs=2,
        random_state=0,
        optimizer_cls=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.05, "momentum": 0.5},
        torch_metrics=MeanAbsoluteError(),
        pl_trainer_kwargs={**QUIET, **devices(ranks, strategy)},
    )


def run(ranks, strategy="lockstep"):
    model = forecaster(ranks, strategy).fit(series()[:5], val_series=series()[4:])
    logged = model.trainer.callback_metrics
    metrics = torch.stack([logged["val_loss"].double(), logged["val_MeanAbsoluteError"].double()])
    forecasts = model.predict(3, series())
    return result(model.model, metrics, np.stack([forecast.values() for forecast in forecasts]))


def parts():
    model = forecaster(1, "auto").fit(series())
    return model.model, model.trainer.train_dataloader
