"""One file for each library of models. Each has two functions, which use the library as its own manual does.

`run(ranks, strategy)` trains and predicts, and returns the weights, a validation metric and the predictions.
`parts()` returns a LightningModule and its training loader.
"""

from importlib import import_module

import torch

LIBRARIES = [
    "darts",
    "neuralforecast",
    "pytorch_tabular",
    "pytorch_forecasting",
    "scvi",
    "torch_geometric",
    "transformers",
]
GLOBAL_BATCH = 4
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def job(library):
    return import_module(f"{__name__}.{library}")


def devices(ranks, strategy):
    return {"accelerator": "cpu", "devices": ranks, "strategy": strategy if ranks > 1 else "auto"}


def result(module, metric, predictions):
    weights = {name: value.detach().clone() for name, value in module.named_parameters()}
    return {"weights": weights, "metric": torch.as_tensor(metric), "predictions": torch.as_tensor(predictions)}


def waves(count, length):
    """`count` series as the rows of an array."""
    times, phases = torch.arange(length).double(), torch.arange(count).double()[:, None]
    return ((times / 3 + phases).sin() * (1 + phases / 5) + times / 20).numpy()
