"""An Optuna study with pruning. `python -m tests.libraries.search` runs it on two ranks, as a plain script."""

import json
from pathlib import Path

import optuna
import torch
from optuna_integration import PyTorchLightningPruningCallback

from tests.toys import Toy, loader, trainer, weights


class Model(Toy):
    def __init__(self, learning_rate):
        super().__init__()
        self.learning_rate = learning_rate

    def validation_step(self, ids):
        self.log("val_loss", self.loss(ids))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


def search(ranks):
    def objective(trial):
        model, size = Model(trial.suggest_float("learning_rate", 1e-3, 0.2, log=True)), 4 // ranks
        pruning = PyTorchLightningPruningCallback(trial, "val_loss")
        fit = trainer("lockstep" if ranks > 1 else "auto", devices=ranks, max_epochs=3, callbacks=[pruning])
        fit.fit(model, loader(11, size), loader(7, size))
        pruning.check_pruned()
        trial.set_user_attr("weights", weights(model).tolist())
        with torch.no_grad():
            trial.set_user_attr("errors", model.errors(torch.arange(5)).tolist())
        return fit.callback_metrics["val_loss"].item()

    study = optuna.create_study(
        storage=f"sqlite:///on_{ranks}.db",
        sampler=optuna.samplers.RandomSampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
    )
    study.optimize(objective, n_trials=3)
    return [
        {"state": each.state.name, "losses": list(each.intermediate_values.values()), **each.user_attrs}
        for each in study.trials
    ]


if __name__ == "__main__":
    Path("trials.json").write_text(json.dumps(search(2)))
