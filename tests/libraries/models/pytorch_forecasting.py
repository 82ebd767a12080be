import lightning as L
import numpy as np
import pandas as pd
import torch
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

from tests.libraries.models import GLOBAL_BATCH, QUIET, devices, result, waves


def datasets():
    ids, times = np.indices((7, 10))
    frame = pd.DataFrame({"series": ids.ravel(), "time": times.ravel(), "y": waves(7, 10).ravel()})
    training = TimeSeriesDataSet(
        frame[frame.time < 8],
        time_idx="time",
        target="y",
        group_ids=["series"],
        max_encoder_length=4,
        max_prediction_length=2,
        time_varying_unknown_reals=["y"],
        add_relative_time_idx=True,
    )
    return training, TimeSeriesDataSet.from_dataset(training, frame, predict=True)


def parts(ranks=1):
    L.seed_everything(0)
    training, _ = datasets()
    model = TemporalFusionTransformer.from_dataset(
        training, hidden_size=4, hidden_continuous_size=2, dropout=0.0, optimizer="sgd", learning_rate=0.05
    )
    # By default it drops the last batch.
    return model, training.to_dataloader(batch_size=GLOBAL_BATCH // ranks, drop_last=False)


def run(ranks, strategy="lockstep"):
    (model, loader), (_, validation) = parts(ranks), datasets()
    trainer = L.Trainer(max_epochs=2, gradient_clip_val=0.5, **QUIET, **devices(ranks, strategy))
    trainer.fit(model, loader, validation.to_dataloader(train=False, batch_size=GLOBAL_BATCH // ranks))
    metrics = torch.stack([trainer.callback_metrics[name] for name in ("val_loss", "val_MAE")])
    return result(model, metrics, model.predict(validation, trainer_kwargs={"accelerator": "cpu", "devices": 1}))
