"""The keys of a job's config: which are missing, which nothing reads, and which hold a value of the wrong kind."""

import copy
import difflib
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.sources import KeyPath, Setting, leaves

# A job passes all that is under these keys to a class, which refuses what it does not know.
_ARGUMENTS = ("strategy", "model", "data", "trainer")
_SECTIONS = (*_ARGUMENTS, "hardware", "comm_hook")
_REQUIRED = (
    *("replicas", "batch_size", "seed", "warmup_steps", "ckpt_path", "memory_budget", "simulate_memory"),
    *("trainer", "hardware.accelerator", "comm_hook.hook"),
)
# These are the keys that a job reads. Any other has an effect only if one of these interpolates it.
_READ = (*_ARGUMENTS, *_REQUIRED, "comm_hook.state", "monitor", "monitor_mode", "verify", "data_divides_batch")


def missing(config: dict[str, Any]) -> list[str]:
    """The top-level keys that every job needs and this config lacks."""
    return [name for key in _REQUIRED if (name := key.partition(".")[0]) not in config]


def check_sections(config: DictConfig, written: dict[KeyPath, Setting]) -> None:
    """Raise if a single value, or nothing, has taken the place of all the keys of a section such as `trainer`."""
    for name in _SECTIONS:
        if name not in config or OmegaConf.is_dict(config[name]):
            continue
        value = config[name]
        setting = written.get((name,))
        place = f" in {setting.file}" if setting and setting.file else ""
        if value is None:
            raise ConfigurationError(
                f"`{name}:`{place} has no keys under it, which erases all its defaults. Remove that line."
            )
        raise ConfigurationError(
            f"`{name}: {value}`{place} puts a single value in the place of the keys under {name}. To choose one of "
            f"that group's files, write `- override /{name}: {value}` under `defaults:`, or {name}={value} on the "
            "command line."
        )


def without_effect(config: DictConfig, hydra: Any, written: dict[KeyPath, Setting]) -> dict[str, str]:
    """Find the user's keys that nothing reads, not even by interpolation. Each maps to a note for the user.

    Raises ConfigurationError for an experiment's file that is left without any effect for want of a `# @package` line.
    """
    hydra_settings = OmegaConf.to_yaml({name: hydra.get(name) for name in ("run", "sweep", "launcher")})
    unread = {path: setting for path, setting in written.items() if not _is_read(path, config, hydra_settings)}
    files_in_use = {setting.file for path, setting in written.items() if path not in unread}
    notes = {}
    for path, setting in unread.items():
        key = ".".join(path)
        is_experiment = setting.file is not None and setting.file.startswith("experiment/")
        if is_experiment and setting.file not in files_in_use and path[0] in ("experiment", "global", "_global"):
            raise ConfigurationError(
                f"Nothing reads {setting.file}, since Hydra has put its keys under `{path[0]}`. "
                "Make `# @package _global_` its first line."
            )
        if any("." in name for name in path):
            hint = "A YAML file nests keys by indentation, and not by dots."
        elif nearest := _nearest(key, config):
            hint = f"The nearest real key is {nearest}."
        else:
            hint = "`lockstep --help` lists the keys." if setting.file else "It only tells repeated jobs apart."
        place = f" in {setting.file}" if setting.file else ""
        notes[key] = f"{key}{place} has no effect, since nothing reads it. {hint}"
    return notes


def check_numbers(config: DictConfig, written: dict[KeyPath, Setting]) -> None:
    """Raise if the user has put text in the place of one of our numbers, which would otherwise fail much later."""
    for path, setting in written.items():
        is_for_users_class = (*path[:-1], "_target_") in written
        if path[0] in _ARGUMENTS and type(setting.shipped) in (int, float) and not is_for_users_class:
            key = ".".join(path)
            if isinstance(value := OmegaConf.select(config, key), str):
                raise ConfigurationError(f"{key}={value} cannot be used. Give a number.")


def _what_is_read(config: DictConfig) -> Any:
    nodes = (OmegaConf.select(config, key) for key in _READ)
    return [OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node for node in nodes]


def _is_read(path: KeyPath, config: DictConfig, hydra_settings: str) -> bool:
    for read in _READ:
        if all(own == name for own, name in zip(path, read.split("."), strict=False)):
            return True
    if any("." in name for name in path):  # no interpolation can name such a key
        return False
    key = ".".join(path)
    return _is_interpolated(config, key) or bool(re.search(rf"\$\{{[^}}]*\b{re.escape(key)}\b", hydra_settings))


def _is_interpolated(config: DictConfig, key: str) -> bool:
    """Whether changing this key changes a value that the job reads."""
    changed = copy.deepcopy(config)
    try:
        OmegaConf.update(changed, key, "another value", merge=False, force_add=True)
        return bool(_what_is_read(changed) != _what_is_read(config))
    except OmegaConfBaseException:
        return True


def _nearest(key: str, config: DictConfig) -> str | None:
    present = (".".join(path) for path, _ in leaves(OmegaConf.to_container(config)))
    real = (each for each in present if f"{each}.".startswith(tuple(f"{read}." for read in _READ)))
    by_name = {each.rpartition(".")[2]: each for each in sorted(real, key=len, reverse=True)}
    return next((by_name[name] for name in difflib.get_close_matches(key.rpartition(".")[2], by_name, 1, 0.7)), None)
