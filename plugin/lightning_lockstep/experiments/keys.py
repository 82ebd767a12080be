"""The keys of a job's config: which are missing, which nothing reads, and which hold text in the place of a number."""

import copy
import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_lockstep.errors import ConfigurationError

# A job passes all that is under these keys to a class, which refuses what it does not know.
_ARGUMENTS = ("strategy", "model", "data", "trainer")
_REQUIRED = (
    *("replicas", "batch_size", "seed", "warmup_steps", "ckpt_path", "memory_budget", "simulate_memory"),
    *("trainer", "hardware.accelerator", "comm_hook.hook"),
)
_READ = (*_ARGUMENTS, *_REQUIRED, "comm_hook.state", "monitor", "monitor_mode", "verify")
_NUMBER_WORDS = {"int", "float", "None", "NoneType", "Optional", "Union", "typing", "class"}


def missing(config: dict[str, Any]) -> list[str]:
    """The top-level keys that every job needs and this config lacks."""
    return [name for key in _REQUIRED if (name := key.partition(".")[0]) not in config]


def without_effect(config: DictConfig, hydra: Any, overrides: Iterable[str]) -> dict[str, str]:
    """Find the overridden keys that nothing reads, not even by interpolation. Each maps to a note for the user."""
    launching = OmegaConf.to_yaml({name: hydra.get(name) for name in ("run", "sweep", "launcher")})
    found = {}
    for key in overrides:
        is_read = any(f"{key}.".startswith(f"{read}.") or read.startswith(f"{key}.") for read in _READ)
        if is_read or key.startswith("~") or "@" in key or OmegaConf.select(config, key, default=...) is ...:
            continue
        if not (_is_interpolated(config, key) or re.search(rf"\$\{{[^}}]*\b{re.escape(key)}\b", launching)):
            nearest = _nearest(key, config)
            hint = f"The nearest real key is {nearest}." if nearest else "It only tells repeated jobs apart."
            found[key] = f"{key} has no effect, since nothing reads it. {hint}"
    return found


def check_numbers(config: dict[str, Any], overrides: Iterable[str], locate: Callable[[str, str], Any]) -> list[str]:
    """Find text given for a numeric argument, which often passes the constructor and fails far from its key.

    This raises for the classes of Lockstep and Lightning. Any other class may accept the text, whatever its signature
    suggests, so for those it returns a note.
    """
    notes = []
    for key in overrides:
        *path, name = key.split(".")
        node: Any = config
        for part in path:
            node = node.get(part) if isinstance(node, dict) else None
        if not (isinstance(node, dict) and isinstance(node.get(name), str) and "_target_" in node):
            continue
        try:
            parameter = inspect.signature(locate(node["_target_"], ".".join(path))).parameters.get(name)
        except (TypeError, ValueError):  # it has no signature, or building it will report the error
            continue
        if parameter is not None and _takes_numbers_only(parameter):
            if node["_target_"].startswith(("lightning_lockstep.", "lightning.")):
                raise ConfigurationError(f"{key}={node[name]} cannot be used. Give a number.")
            notes.append(f"{key}={node[name]} is text, but the signature of {node['_target_']} suggests a number.")
    return notes


def _takes_numbers_only(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return type(parameter.default) in (int, float)
    return set(re.findall(r"\w+", str(parameter.annotation))) <= _NUMBER_WORDS


def _what_is_read(config: DictConfig) -> Any:
    nodes = (OmegaConf.select(config, key) for key in _READ)
    return [OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node for node in nodes]


def _is_interpolated(config: DictConfig, key: str) -> bool:
    changed = copy.deepcopy(config)
    OmegaConf.update(changed, key, "another value", merge=False)
    try:
        return bool(_what_is_read(changed) != _what_is_read(config))
    except OmegaConfBaseException:
        return True


def _nearest(key: str, config: DictConfig) -> str | None:
    real = (
        each for each in _leaves(OmegaConf.to_container(config)) if f"{each}.".startswith(tuple(f"{r}." for r in _READ))
    )
    by_name = {each.rpartition(".")[2]: each for each in sorted(real, key=len, reverse=True)}
    return next((by_name[name] for name in difflib.get_close_matches(key.rpartition(".")[2], by_name, 1, 0.7)), None)


def _leaves(node: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _leaves(child, (*path, str(name)))
    else:
        yield ".".join(path)
