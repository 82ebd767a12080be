"""What a release offers and stores.

`python -m tests.released.record FOLDER CHECKOUT` writes it down. Run it with the release's package, and give the
release's own checkout, whose manual says which names are public.
"""

import importlib
import inspect
import json
import re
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

MODULES = [
    "lightning_lockstep",
    "lightning_lockstep.errors",
    "lightning_lockstep.fabric",
    "lightning_lockstep.lightning_fabric",
    "lightning_lockstep.pytorch_lightning",
    "lightning_lockstep.strategies.lockstep",
    "lightning_lockstep.strategies.data_parallel",
    "lightning_lockstep.strategies.parameter_server",
    "lightning_lockstep.experiments.data",
    "lightning_lockstep.experiments.models",
    "lightning_lockstep.experiments.models.language",
    "lightning_lockstep.experiments.sweep",
]
MAINTAINERS_PAGES = {"architecture", "benchmark", "edge-cases", "formats"}


def shown_words(checkout):
    """The words that users see as code: in the manual, the notebooks' cells and the configs."""
    manual = [page for page in checkout.glob("docs/*.md") if page.stem not in MAINTAINERS_PAGES]
    pages = [checkout / "README.md", *manual]
    code = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`|:::.*?\n\n", page.read_text(), re.DOTALL)]
    code += [file.read_text() for file in checkout.glob("conf/**/*.yaml")]
    for notebook in checkout.glob("notebooks/*.ipynb"):
        code += ["".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"] if "outputs" in cell]
    return set(re.findall(r"\w+", " ".join(code)))


def shown_names(checkout):
    """The classes and functions that users are shown, each with its arguments and the members that they are shown."""
    words, names = shown_words(checkout), {}
    for path in MODULES:
        source = checkout.joinpath("plugin", *path.split("."))
        if not (source.is_dir() or source.with_suffix(".py").exists()):
            continue
        module = importlib.import_module(path)
        for name in sorted(words.intersection(getattr(module, "__all__", vars(module)))):
            value = getattr(module, name)
            is_offered = hasattr(module, "__all__") or getattr(value, "__module__", None) == path
            if is_offered and callable(value):
                found = describe(value)
                names[f"{path}:{name}"] = {**found, "members": sorted(words.intersection(found["members"]))}
    return names


def settings():
    """The strategy strings, the commands and the config keys."""
    folder = Path(importlib.import_module("lightning_lockstep.conf").__file__).parent
    configs = {str(file.relative_to(folder)): OmegaConf.load(file) for file in sorted(folder.rglob("*.yaml"))}
    return {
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
        logged = {name: float(self.trainer.callback_metrics[name]) for name in ("loss", "count")}
        self.seen.append({"weights": weights(self).tolist(), **logged})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class ByWeight(BySamples):
    def training_step(self, ids, index):
        return {"loss": super().training_step(ids, index), "weight": (ids % 4 + 1).sum()}


class WithoutDropout(BySamples):
    hidden = Toy.hidden


class SavesMidWindow(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (0, 2):
            trainer.save_checkpoint(self.path)


def fit(kind, seed, resume=None, callbacks=None):
    """The weights and the logged values at the end of each epoch, from two ranks."""

    def train():
        torch.manual_seed(seed)
        model, run = kind(), trainer(max_epochs=3, accumulate_grad_batches=2, callbacks=callbacks)
        run.fit(model, loader(17, shuffle=True), ckpt_path=resume)
        return model.seen

    return run_ranks(train)[0]


def record(folder, checkout):
    surface = {"names": shown_names(checkout), **settings()}
    (folder / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")
    endings = {"WithoutDropout": fit(WithoutDropout, seed=0)}
    for kind in (BySamples, ByWeight):
        path = folder / f"{kind.__name__}.ckpt"
        fit(kind, seed=0, callbacks=[SavesMidWindow(path)])
        endings[kind.__name__] = fit(kind, seed=1, resume=path)[:1]
    (folder / "endings.json").write_text(json.dumps(endings, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        job = ["strategy=ddp", "trainer.max_steps=20", "hydra.run.dir=."]
        subprocess.run([sys.executable, "-m", "lightning_lockstep.experiments", *job], cwd=scratch, check=True)
        shutil.copy(Path(scratch, "result.json"), folder)


if __name__ == "__main__":
    # By way of an import, so that the ranks can import the classes.
    importlib.import_module(__spec__.name).record(*(Path(argument).resolve() for argument in sys.argv[1:]))
