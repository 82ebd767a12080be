"""One job of the command. Its config is a plain dict, so that a process without Hydra's state can run it."""

import copy
import json
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, cast

import torch
from hydra.utils import get_object
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments import keys, masking
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.sizes import parse_bytes
from lightning_lockstep.experiments.sources import KeyPath, Setting, written_by_user

FILE = "job.json"
_GROUPS = ("strategy", "model", "data")
_COUNTS = {"replicas": 1, "batch_size": 1, "seed": 0, "warmup_steps": 1}
_SWITCHES = ("data_divides_batch", "simulate_memory", "verify")
_SET_ELSEWHERE = {"devices": "replicas", "accelerator": "hardware", "strategy": "strategy"}


@dataclass
class Job:
    """`names` says what to call the strategy, the model and the data. `overrides` are those of the command line."""

    config: dict[str, Any]
    names: dict[str, str]
    overrides: dict[str, str]
    folder: Path
    written: list[str] = field(default_factory=list)  # the keys that the user set, on the command line or in a file
    ignored: dict[str, str] = field(default_factory=dict)  # those of them that nothing reads, each with a note

    def __post_init__(self) -> None:
        masking.remember([self.config, self.overrides])

    @classmethod
    def from_hydra(cls, config: DictConfig, hydra: Any, folder: Path) -> Self:
        """`hydra` is the config's `hydra` node. Raises ConfigurationError for a value that no job can run with."""
        written = written_by_user(hydra)
        try:
            keys.check_sections(config, written)
            if epochs := written.get(("trainer", "max_epochs")):  # our default for the data may have overwritten it
                config = copy.deepcopy(config)
                config.trainer.max_epochs = epochs.value
            plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
        except OmegaConfBaseException as error:
            raise ConfigurationError(f"{error.full_key} has no value: {str(error).splitlines()[0]}") from None
        job = cls(plain, {}, task_overrides(hydra), folder, [".".join(path) for path in written])
        if missing := keys.missing(plain):
            raise ConfigurationError(f"The config lacks {', '.join(missing)}. Start its defaults list with `config`.")
        for group in _GROUPS:
            job._name_choice(group, hydra.runtime.choices.get(group))
        if (start := Path(hydra.runtime.cwd)) != Path.cwd():  # under hydra.job.chdir
            for node, key in ((plain["data"], "path"), (plain, "ckpt_path")):
                if node.get(key):
                    node[key] = str(start / Path(str(node[key])).expanduser())
        job._choose_batch_size(written)
        job._remove_default_epochs()
        job._check()
        keys.check_numbers(config, written)
        job.ignored = keys.without_effect(config, hydra, written)
        return job

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / FILE).read_bytes()), folder=folder)

    def write(self) -> None:
        """Write the job for its workers. They need its secrets, so only the file's owner may read it.

        Call `mask_stored_job` once the workers have finished.
        """
        (self.folder / FILE).unlink(missing_ok=True)
        (self.folder / FILE).touch(0o600)
        content = {name: value for name, value in vars(self).items() if name != "folder"}
        (self.folder / FILE).write_text(json.dumps(content, indent=2, default=str), encoding="utf-8")

    def target(self, group: str) -> Any:
        return locate(self.config[group]["_target_"], group)

    @property
    def hardware(self) -> str:
        """One of "cpu", "cuda" and "simulated". It ignores the strategy, so that compared jobs get the same."""
        chosen = self.config["hardware"]["accelerator"]
        if chosen == "auto":
            return "cuda" if torch.cuda.device_count() >= self.config["replicas"] // self.nodes else "cpu"
        return chosen

    @property
    def nodes(self) -> int:
        return self.config["trainer"].get("num_nodes", 1)

    @property
    def replicas(self) -> int:
        return 1 if self.config["strategy"]["_target_"].endswith(".SingleDeviceStrategy") else self.config["replicas"]

    @property
    def devices(self) -> int:
        return self.replicas + (self.config["strategy"].get("output_device") is not None)

    @property
    def memory_budget_bytes(self) -> int | None:
        budget = self.config["memory_budget"]
        return None if budget is None else parse_bytes(budget)

    @property
    def needs_memory(self) -> bool:
        """Whether the user asked for memory figures. If so, a job that cannot measure them has failed."""
        return self.hardware == "simulated" or self.config["memory_budget"] is not None

    def blank_result(self) -> Result:
        output_device = self.config["strategy"].get("output_device")
        return Result(
            strategy=self.names["strategy"],
            model=self.names["model"],
            data=self.names["data"],
            replicas=self.replicas,
            hardware=self.hardware,
            overrides=self.overrides,
            ignored_keys=list(self.ignored),
            seed=self.config["seed"],
            balance_by=self._balance_by(),
            output_device=output_device % self.devices if isinstance(output_device, int) else None,
            memory_budget_bytes=self.memory_budget_bytes,
        )

    def _balance_by(self) -> str | None:
        lengths = self.config["strategy"].get("balance_by")
        return lengths if lengths is None or isinstance(lengths, str) else "a function"

    def _name_choice(self, group: str, choice: str | None) -> None:
        """Name the group's choice. If `_target_` was replaced, take out the arguments meant for our own class."""
        node = self.config.get(group)
        if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
            raise ConfigurationError(f"{group} is {node!r}, which has no _target_. Name its class in {group}._target_.")
        self.names[group] = choice or node["_target_"].rpartition(".")[2]
        shipped_file = files("lightning_lockstep.conf") / group / f"{choice}.yaml"
        if not shipped_file.is_file():
            return
        shipped = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(shipped_file.read_text("utf-8"))))
        if shipped.get("_target_", node["_target_"]) == node["_target_"]:
            return
        self.names[group] = node["_target_"].rpartition(".")[2]
        for key, value in shipped.items():
            untouched = node.get(key) == value or (str(value).startswith("${") and node.get(key) is None)
            if untouched and not self._has_written(f"{group}.{key}"):
                node.pop(key, None)

    def _choose_batch_size(self, written: dict[KeyPath, Setting]) -> None:
        """`batch_size` and `data.batch_size` set one thing, so take the one that the user wrote last."""
        data_batch_size = self.config["data"].get("batch_size")
        if data_batch_size is None or data_batch_size == self.config["batch_size"]:
            return
        paths = [("batch_size",), ("data", "batch_size")]
        precedence, data_precedence = (written[path].precedence if path in written else -1 for path in paths)
        if precedence == data_precedence >= 0:
            raise ConfigurationError(
                f"data.batch_size={data_batch_size} contradicts batch_size={self.config['batch_size']}. Give only one."
            )
        if data_precedence >= precedence:
            self.config["batch_size"] = data_batch_size

    def _remove_default_epochs(self) -> None:
        """If the user has set a limit on steps or time, keep our default number of epochs from cutting it short."""
        trainer = self.config["trainer"]
        limits = [trainer.get(key) for key in ("max_steps", "max_time") if self._has_written(f"trainer.{key}")]
        if any(limit not in (None, -1) for limit in limits) and not self._has_written("trainer.max_epochs"):
            trainer["max_epochs"] = -1

    def _has_written(self, key: str) -> bool:
        return any(f"{written}.".startswith(f"{key}.") for written in self.written)

    def _check(self) -> None:
        for key, least in _COUNTS.items():
            value = self.config[key]
            if type(value) is not int or not least <= value < 2**32:
                raise ConfigurationError(f"{key}={value} cannot be used. Give a whole number from {least} up.")
        for key, instead in _SET_ELSEWHERE.items():
            if key in self.config["trainer"]:
                raise ConfigurationError(f"trainer.{key} follows from `{instead}`. Set that in its place.")
        if isinstance(max_time := self.config["trainer"].get("max_time"), int | float):
            raise ConfigurationError(
                f"trainer.max_time is the number {max_time}. Give days, hours, minutes and seconds in quotes, as in "
                '"01:00:00:00". Without quotes, YAML reads 1:00:00:00 as a number in base 60.'
            )
        if self.replicas % self.nodes:
            raise ConfigurationError(f"replicas={self.replicas} counts all nodes. Give a multiple of {self.nodes}.")
        if self.hardware not in ("cpu", "cuda", "simulated"):
            raise ConfigurationError(f"hardware.accelerator={self.hardware} is unknown. Use cpu, cuda or simulated.")
        if self.hardware == "cuda" and (needed := self.devices // self.nodes) > torch.cuda.device_count():
            raise ConfigurationError(
                f"strategy={self.names['strategy']} replicas={self.replicas} needs {needed} GPUs, and there are "
                f"{torch.cuda.device_count()}. Lower replicas, or use hardware=cpu or hardware=simulated."
            )
        for key in _SWITCHES:
            if self.config.get(key) not in (None, True, False):
                raise ConfigurationError(f"{key}={self.config[key]} cannot be used. Give true or false.")
        if self.config.get("monitor_mode") not in (None, "min", "max"):
            raise ConfigurationError(f"monitor_mode={self.config['monitor_mode']} cannot be used. Give min or max.")
        if (checkpoint := self.config["ckpt_path"]) and not Path(str(checkpoint)).is_file():
            raise ConfigurationError(f"ckpt_path={checkpoint} is not a file. Give a .ckpt file.")
        if self.config["memory_budget"] is not None:
            parse_bytes(self.config["memory_budget"])


def mask_stored_job(folder: Path) -> None:
    """Take the secrets out of the job's file, once no worker will read it any more."""
    if (file := folder / FILE).exists():
        content = json.loads(file.read_bytes())
        masking.remember([content["config"], content["overrides"]])
        file.write_text(json.dumps(masking.mask_settings(content), indent=2), encoding="utf-8")


def own_rank() -> int:
    return getattr(rank_zero_only, "rank", 0)


def is_first_rank() -> bool:
    """A single job's other ranks run the whole command too, and must leave the files and the summary to rank 0."""
    return own_rank() == 0


def task_overrides(hydra: Any) -> dict[str, str]:
    pairs = (override.lstrip("+").partition("=") for override in hydra.overrides.task)
    return {key: value for key, _, value in pairs}


def locate(path: str, key: str) -> Any:
    """The class or function that the config's `key` names."""
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        raise ConfigurationError(
            f"{key}._target_={path} cannot be imported: {error.__cause__ or error}. "
            "Name a class as module.Class, in a module that is installed or in the current folder."
        ) from None
