"""From a job's config to its DataModule, LightningModule, Strategy and Trainer."""

import inspect
from itertools import islice
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from lightning_lockstep.adapters.trainer.short_fit import SHORT_FIT
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.experiments.data.lines import Lines
from lightning_lockstep.experiments.data.tensors import InMemory
from lightning_lockstep.experiments.data.text import Text
from lightning_lockstep.experiments.job import Job, locate
from lightning_lockstep.experiments.quiet import quiet_lightning

# The arguments that a model can get from the DataModule, each with the kind of data that has it.
_SIZES_FROM_DATA = {"input_shape": "images", "classes": "images", "vocabulary": "text", "context": "text"}
_ADVICE = {"images": "data=digits or data=idx", "text": "data=text"}
_BATCHES_TO_INSPECT = 1000

# The Trainer's arguments for a fit that is only measured.
MEASURED_FIT: dict[str, Any] = {**SHORT_FIT, "callbacks": None, "logger": False}


def takes_batch_size(job: Job) -> bool:
    return "batch_size" in job.config["data"] or "batch_size" in inspect.signature(job.target("data")).parameters


def build_data(job: Job, batch_size: int) -> LightningDataModule:
    """The job's data, with `batch_size` and `seed` passed to a class that takes them."""
    node = dict(job.config["data"])
    if takes_batch_size(job):
        node["batch_size"] = batch_size
    if "seed" in inspect.signature(job.target("data")).parameters:
        node.setdefault("seed", job.config["seed"])
    seed_everything(job.config["seed"], workers=True, verbose=False)
    return _expect(build(node, "data"), LightningDataModule, "data")


def check_lengths(job: Job, data: LightningDataModule) -> None:
    """Of the built-in data, only lines of text have lengths to balance by."""
    if job.config["strategy"].get("balance_by") != "lengths" or not isinstance(data, InMemory):
        return
    if _is_ours(type(data)) and not isinstance(data.train_set, Lines):
        fix = "Add data.lines=true" if isinstance(data, Text) else "Use data=text"
        raise ConfigurationError(
            f"strategy={job.names['strategy']} divides each batch by its samples' lengths, and those of "
            f"data={job.names['data']} are all alike. {fix}, or use strategy=ddp."
        )


def build_model(job: Job, data: LightningDataModule) -> LightningModule:
    """The job's model, sized for `data`, with initial weights that depend on the seed alone."""
    node = _fit_to_data(job.config["model"], "model", job, data)
    seed_everything(job.config["seed"], workers=True, verbose=False)
    return _expect(build(node, "model"), LightningModule, "model")


def build_strategy(job: Job, first_device: torch.device) -> Any:
    node = job.config["strategy"]
    if job.target("strategy") is SingleDeviceStrategy:  # the one strategy that Lightning does not give its devices
        node = {"device": str(first_device), **node}
    return build(node, "strategy")


def build_trainer(job: Job, *ours: Callback, **options: Any) -> Trainer:
    """A Trainer with the arguments in the config's `trainer`, then `options`, and our callbacks."""
    arguments = {"default_root_dir": job.folder, **job.config["trainer"], **options}
    trainer_class = locate(arguments.pop("_target_"), "trainer")
    arguments = {key: value if key in options else build(value, f"trainer.{key}") for key, value in arguments.items()}
    callbacks = arguments.pop("callbacks", None) or []
    if isinstance(callbacks, dict):
        callbacks = list(callbacks.values())
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    try:
        return trainer_class(callbacks=[*ours, *callbacks], **arguments)
    except LockstepError:
        raise
    except Exception as error:
        raise ConfigurationError(f"The Trainer refuses its arguments: {error}") from error


def build(node: Any, key: str) -> Any:
    """Instantiate the config node at `key`. A value with no `_target_` in it is returned as it is."""
    if not isinstance(node, dict | list):
        return node
    try:
        return instantiate(node, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        if isinstance(cause, LockstepError):
            raise cause from None
        raise ConfigurationError(f"{key} cannot be built from its config: {type(cause).__name__}: {cause}") from cause


def _expect(built: Any, kind: type, key: str) -> Any:
    if not isinstance(built, kind):
        raise ConfigurationError(
            f"{key}._target_ gives a {type(built).__name__}. Name a subclass of lightning.pytorch.{kind.__name__}."
        )
    return built


def _fit_to_data(node: Any, key: str, job: Job, data: LightningDataModule) -> Any:
    """Copy `node`, filling in each argument that the data determines, such as the number of classes."""
    if not isinstance(node, dict):
        return node
    node = {name: _fit_to_data(value, f"{key}.{name}", job, data) for name, value in node.items()}
    if "_target_" not in node:
        return node
    target = locate(node["_target_"], key)
    wanted = [name for name in inspect.signature(target).parameters if name in _SIZES_FROM_DATA]
    facts = {name: getattr(data, name) for name in wanted if hasattr(data, name)}
    unknown = [name for name in wanted if name not in facts and node.get(name) is None]
    if unknown and _is_ours(target):
        kind = _SIZES_FROM_DATA[unknown[0]]
        if _is_ours(type(data)):
            raise ConfigurationError(
                f"model={job.names['model']} takes {kind}, which data={job.names['data']} does not give. "
                f"Use {_ADVICE[kind]}, or another model."
            )
        facts = _infer_from_batches(job, key, unknown) | facts
    for name, fact in facts.items():
        given = node.get(name)
        if given is None:
            node[name] = fact
        elif isinstance(given, int) and isinstance(fact, int) and given < fact:
            raise ConfigurationError(f"{key}.{name} is {given}, and the data needs {fact}. Raise it or leave it out.")
    return node


def _is_ours(target: Any) -> bool:
    return getattr(target, "__module__", "").startswith("lightning_lockstep.")


def _infer_from_batches(job: Job, key: str, names: list[str]) -> dict[str, Any]:
    """Infer these arguments from the batches of a user's DataModule. It builds a new one, as `setup` may edit it."""
    data = build_data(job, job.config["batch_size"])
    with quiet_lightning():  # The DataModule may ask its Trainer for the world size.
        data.trainer = Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False)
    data.prepare_data()
    data.setup("fit")
    facts: dict[str, Any] = {}
    for batch in islice(data.train_dataloader(), _BATCHES_TO_INSPECT):
        pair = isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(x, Tensor) for x in batch)
        if not pair or batch[1].is_floating_point():
            break
        inputs, labels = batch
        if inputs.is_floating_point():
            facts.update(
                input_shape=list(inputs.shape[1:]), classes=max(facts.get("classes", 0), int(labels.max()) + 1)
            )
        else:
            highest = int(max(inputs.max(), labels.max()))
            facts["vocabulary"] = max(facts.get("vocabulary", 0), highest + 1)
            facts["context"] = max(facts.get("context", 0), inputs.shape[-1])
    for name in names:
        if name not in facts:
            raise ConfigurationError(
                f"model={job.names['model']} takes batches of ({_SIZES_FROM_DATA[name]}, whole-number labels), and its "
                f"{key}.{name} cannot be read off those of {job.names['data']}. Name a model that fits the data."
            )
    return {name: facts[name] for name in names}
