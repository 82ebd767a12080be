"""Which keys of a composed config the user wrote, and where: on the command line, or in which YAML file.

Hydra keeps no record of that, so this goes through the job's defaults list again, with Hydra's own loader.
"""

import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from lightning_lockstep.errors import ConfigurationError

_SHIPPED = "pkg://lightning_lockstep.conf"
_PACKAGE_LINE = re.compile(r"^\s*#+\s*@package\s+(\S+)", re.MULTILINE)

KeyPath = tuple[str, ...]


class Setting(NamedTuple):
    """A value as the user wrote it. `file` is None on the command line, and a higher `precedence` wins.

    `shipped` is the value that it replaces in one of our own files, if any.
    """

    value: Any
    file: str | None
    precedence: int
    shipped: Any


def written_by_user(hydra: Any) -> dict[KeyPath, Setting]:
    """The user's settings that are in force. `hydra` is the config's `hydra` node.

    Raises ConfigurationError for a file whose `# @package` line Hydra has overlooked.
    """
    repository = _repository(hydra)
    typed = cast(list[str], OmegaConf.to_container(hydra.overrides.task))
    overrides = OverridesParser.create().parse_overrides(typed)
    composition = create_defaults_list(
        repository, hydra.job.config_name, overrides, prepend_hydra=True, skip_missing=True
    )
    written: dict[KeyPath, Setting] = {}
    shipped: dict[KeyPath, Any] = {}
    for precedence, default in enumerate(composition.defaults):
        name = str(default.config_path)
        package = tuple(default.package.split(".")) if default.package else ()
        # Our `epochs` group comes after the user's `trainer` file, but only holds defaults.
        if package[:1] == ("hydra",) or name.startswith("epochs/"):
            continue
        loaded = repository.load_config(name)
        assert loaded is not None
        values = dict(leaves(OmegaConf.to_container(loaded.config), package))
        if loaded.path == _SHIPPED:
            shipped |= values
            written = {path: setting for path, setting in written.items() if path not in values}
            continue
        file = f"{name.removesuffix('.yaml')}.yaml"
        _check_package_line(file, default, loaded)
        written |= {path: Setting(value, file, precedence, shipped.get(path)) for path, value in values.items()}
    for override in composition.config_overrides:
        key = tuple(override.key_or_group.split("."))
        if override.is_delete():
            written = {path: setting for path, setting in written.items() if path[: len(key)] != key}
            continue
        for path, value in leaves(override.value(), key):
            written[path] = Setting(value, None, len(composition.defaults), shipped.get(path))
    return {path: setting for path, setting in written.items() if path[0] not in ("hydra", "defaults")}


def leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value in nested dicts that is no dict itself, with the keys that lead to it."""
    if isinstance(node, dict):
        for name, child in node.items():
            yield from leaves(child, (*path, str(name)))
    else:
        yield path, node


def _repository(hydra: Any) -> CachingConfigRepository:
    search_path = ConfigSearchPathImpl()
    for source in hydra.runtime.config_sources:
        # Under hydra.job.chdir, the job no longer runs in the folder that a relative path starts from.
        path = Path(hydra.runtime.cwd, source.path) if source.schema == "file" else source.path
        search_path.append(source.provider, f"{source.schema}://{path}")
    return CachingConfigRepository(ConfigRepository(search_path))


def _check_package_line(file: str, default: ResultDefault, loaded: ConfigResult) -> None:
    scheme, _, place = loaded.path.partition("://")
    is_placed_by_defaults_list = "@" in (default.override_key or "")
    if loaded.header["package"] is not None or is_placed_by_defaults_list or scheme not in ("file", "pkg"):
        return
    folder = Path(place) if scheme == "file" else files(place)
    line = _PACKAGE_LINE.search((folder / file).read_text(encoding="utf-8-sig"))
    if line and line[1] not in ("_group_", default.package or "_global_"):
        raise ConfigurationError(
            f"Hydra has overlooked `# @package {line[1]}` in {file}, and put the file's keys under "
            f"`{default.package}`. Make it the first line, with no comment or `---` above it, and save the file as "
            "UTF-8 without a byte order mark."
        )
