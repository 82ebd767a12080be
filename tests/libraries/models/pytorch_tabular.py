import pandas as pd
import torch
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

from tests.libraries.models import GLOBAL_BATCH, devices, result, waves


def frame():
    a, b, c = waves(3, 34)
    return pd.DataFrame({"a": a, "b": b, "kind": [f"k{row % 3}" for row in range(34)], "y": c * a})


def tabular_model(ranks, strategy):
    return TabularModel(
        data_config=DataConfig(target=["y"], continuous_cols=["a", "b"], categorical_cols=["kind"]),
        model_config=CategoryEmbeddingModelConfig(
            task="regression", layers="8", learning_rate=0.05, batch_norm_continuous_input=False
        ),
        optimizer_config=OptimizerConfig(optimizer="SGD"),
        # Early stopping, a checkpoint and loading the best one are on by default.
        trainer_config=TrainerConfig(
            batch_size=GLOBAL_BATCH // ranks, max_epochs=2, progress_bar="none", trainer_kwargs=devices(ranks, strategy)
        ),
        verbose=False,
    )


def run(ranks, strategy="lockstep"):
    model, rows = tabular_model(ranks, strategy), frame()
    logged = model.fit(rows[:23], rows[23:]).callback_metrics
    metrics = [logged["valid_loss"].item(), logged["valid_mean_squared_error"].item()]
    metrics.append(model.evaluate(rows[:9], verbose=False)[0]["test_loss"])
    return result(model.model, torch.tensor(metrics), model.predict(rows).to_numpy())


def parts():
    model, rows = tabular_model(1, "auto"), frame()
    data = model.prepare_dataloader(rows[:23], rows[23:])
    return model.prepare_model(data), data.train_dataloader()
