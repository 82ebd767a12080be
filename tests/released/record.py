"""What a release offers and stores. `python -m tests.released.record FOLDER`, run with that release, writes it down."""

import importlib
import inspect
import json
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import torch
import torchmetrics
from lightning.pytorch import Callback
from lightning.pytorch.strategies import StrategyRegistry
from omegaconf import OmegaConf
from torch import nn

from tests.ranks import run_ranks
from tests.toys import Toy, loader, trainer, weights

PUBLIC = {
    "lightning_lockstep": None,
    "lightning_lockstep.errors": None,
    "lightning_lockstep.strategies.lockstep": ["LockstepStrategy"],
    "lightning_lockstep.strategies.data_parallel": ["DataParallelStrategy"],
    "lightning_lockstep.strategies.parameter_server": ["ParameterServerStrategy"],
    "lightning_lockstep.experiments.data": None,
    "lightning_lockstep.experiments.models": None,
    "lightning_lockstep.experiments.models.language": ["LanguageModel"],
    "lightning_lockstep.experiments.report": None,
    "lightning_lockstep.experiments.sweep": ["ReportCallback", "compare"],
}


def surface():
    """Public names with their arguments and members, strategy strings, commands and config keys."""
    names = {}
    for path, chosen in PUBLIC.items():
        module = importlib.import_module(path)
        for name in chosen or getattr(module, "__all__", None) or [n for n in vars(module) if n[0].isupper()]:
            names[f"{path}:{name}"] = describe(getattr(module, name))
    folder = Path(importlib.import_module("lightning_lockstep.conf").__file__).parent
    configs = {str(file.relative_to(folder)): OmegaConf.load(file) for file in sorted(folder.rglob("*.yaml"))}
    return {
        "names": names,
        "strategies": {
            name: [entry["strategy"].__name__, entry["init_params"]]
            for name, entry in StrategyRegistry.items()
            if name.startswith("lockstep")
        },
        "commands": sorted(e.name for e in entry_points(group="console_scripts") if "lightning_lockstep" in e.value),
        "configs": {name: sorted(keys_of(OmegaConf.to_container(config))) for name, config in configs.items()},
    }


def describe(value):
    ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("lightning_lockstep")]
    is_error = isinstance(value, type) and issubclass(value, BaseException)
    parameters = inspect.signature(value).parameters.values() if callable(value) and not is_error else ()
    return {
        "arguments": {
            p.name: [p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in parameters
        },
        "members": sorted({name for kind in ours for name in vars(kind) if not name.startswith("_")}),
        "bases": [kind.__name__ for kind in value.__mro__] if is_error else [],
    }


def keys_of(config, prefix=""):
    for key, value in config.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from keys_of(value, f"{prefix}{key}.")


class BySamples(Toy):
    """Has dropout, a shuffle and a last batch with one sample, so each rank's random state matters."""

    def build(self):
        self.count = torchmetrics.SumMetric()

    def hidden(self, ids):
        return nn.functional.dropout(super().hidden(ids), 0.3, self.training)

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.count.update(len(ids))
        self.log("loss", loss, on_step=False, on_epoch=True)
        self.log("count", self.count, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.seen.append({name: float(self.trainer.callback_metrics[name]) for name in ("loss", "count")})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class ByWeight(BySamples):
    def training_step(self, ids, index):
        return {"loss": super().training_step(ids, index), "weight": (ids % 4 + 1).sum()}


class SavesMidWindow(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (0, 2):
            trainer.save_checkpoint(self.path)


def fit(kind, seed, resume=None, callbacks=None):
    """The weights and each epoch's logged values, from two ranks."""

    def train():
        torch.manual_seed(seed)
        model, run = kind(), trainer(max_epochs=3, accumulate_grad_batches=2, callbacks=callbacks)
        run.fit(model, loader(17, shuffle=True), ckpt_path=resume)
        return {"weights": weights(model).tolist(), "logged": model.seen}

    return run_ranks(train)[0]


def record(folder):
    (folder / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    endings = {}
    for kind in (BySamples, ByWeight):
        path = folder / f"{kind.__name__}.ckpt"
        fit(kind, seed=0, callbacks=[SavesMidWindow(path)])
        endings[kind.__name__] = fit(kind, seed=1, resume=path)
    (folder / "endings.json").write_text(json.dumps(endings, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        job = ["strategy=ddp", "trainer.max_steps=20", "hydra.run.dir=."]
        subprocess.run([sys.executable, "-m", "lightning_lockstep.experiments", *job], cwd=scratch, check=True)
        shutil.copy(Path(scratch, "result.json"), folder)


if __name__ == "__main__":
    importlib.import_module(__spec__.name).record(Path(sys.argv[1]).resolve())  # so that ranks can import the classes
