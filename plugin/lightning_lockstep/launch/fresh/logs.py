"""The caller's logging levels, filters and warning filters, set again in a rank.

Levels and filters alone do not suffice, since a rank without handlers drops every record below WARNING. So the rank
gets a plain handler for each file and stream that the caller logs to. The caller's handlers are not copied.
"""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle


@dataclass
class _Output:
    """Where one of the caller's handlers writes, and what. `target` is "stdout", "stderr" or a file.

    `in_job_folder` says that the file is a Hydra job's log. A rank writes to its own `rank_N.log` in place of that.
    """

    target: str | Path
    level: int
    formatter: logging.Formatter | None
    filters: list[Any]
    in_job_folder: bool

    def open(self, log: Path | None) -> logging.Handler:
        handler: logging.Handler
        if isinstance(self.target, Path):
            # The file belongs to the caller, so a rank only appends to it and never rotates it.
            handler = logging.FileHandler(log if self.in_job_folder and log else self.target, "a", "utf-8", delay=True)
        else:
            handler = logging.StreamHandler(getattr(sys, self.target))
        handler.setLevel(self.level)
        handler.setFormatter(self.formatter)
        handler.filters = self.filters
        return handler


@dataclass
class _Logger:
    level: int
    propagate: bool
    disabled: bool
    filters: list[Any]
    outputs: list[_Output] | None  # With None, the rank keeps the handlers and filters that it has.


@dataclass
class LogSettings:
    loggers: dict[str, _Logger]
    level_names: dict[str, int]
    disabled_up_to: int
    captures_warnings: bool
    warning_filters: list[tuple[Any, ...]]

    @classmethod
    def capture(cls, log_dir: Path | None) -> Self:
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        filters = [*warnings.filters, *_filters_for_shown_warnings()]
        return cls(
            {
                name: _describe(logger, log_dir)
                for name, logger in loggers.items()
                if isinstance(logger, logging.Logger)
            },
            logging.getLevelNamesMapping(),
            logging.root.manager.disable,
            getattr(warnings.showwarning, "__module__", None) == "logging",
            [(action, text, _name(category), *rest) for action, text, category, *rest in filters],
        )

    def restore(self, log: Path | None) -> None:
        for name, level in self.level_names.items():
            if name not in logging.getLevelNamesMapping():
                logging.addLevelName(level, name)
        for name, described in self.loggers.items():
            logger = logging.getLogger(name)
            logger.level = described.level
            logger.propagate = described.propagate
            logger.disabled = described.disabled
            if described.outputs is not None:
                logger.filters = described.filters
                logger.handlers = [output.open(log) for output in described.outputs]
        logging.disable(self.disabled_up_to)  # this also empties the loggers' caches of levels
        logging.captureWarnings(self.captures_warnings)
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters.extend((action, text, _category(name), *rest) for action, text, name, *rest in self.warning_filters)


def _filters_for_shown_warnings() -> Iterator[tuple[Any, ...]]:
    """Ignore the warnings that this process has shown already, or each call's new ranks would show them again."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            # `getattr` would make a lazy module import itself.
            shown = object.__getattribute__(module, "__dict__").get("__warningregistry__", ())
            for text, category, line in [key for key in list(shown) if isinstance(key, tuple) and len(key) == 3]:
                yield "ignore", re.compile(re.escape(text) + r"\Z"), category, name, line


def _describe(logger: logging.Logger, log_dir: Path | None) -> _Logger:
    if logger.name.partition(".")[0] == "torch":  # torch sets up its own handlers when it is imported
        return _Logger(logger.level, logger.propagate, logger.disabled, [], None)
    outputs = [_output_of(handler, log_dir) for handler in logger.handlers]
    # The rank's log gets all that the rank prints, so what reaches the console is in it already.
    printed = [output.level for output in outputs if isinstance(output.target, str) and not output.filters]
    outputs = [each for each in outputs if not (each.in_job_folder and any(level <= each.level for level in printed))]
    return _Logger(logger.level, logger.propagate, logger.disabled, list(filter(_pickles, logger.filters)), outputs)


def _output_of(handler: logging.Handler, log_dir: Path | None) -> _Output:
    """A handler that writes neither to a file nor to memory becomes one that prints, so that no record is lost."""
    stream = getattr(handler, "stream", None)
    target: str | Path = "stdout" if stream in (sys.stdout, sys.__stdout__) else "stderr"
    if isinstance(handler, logging.FileHandler):
        target = Path(handler.baseFilename)
    elif isinstance(handler, logging.NullHandler) or isinstance(stream, io.StringIO):
        target = Path(os.devnull)
    return _Output(
        target=target,
        level=handler.level,
        formatter=handler.formatter if _pickles(handler.formatter) else None,
        filters=list(filter(_pickles, handler.filters)),
        in_job_folder=isinstance(target, Path) and log_dir is not None and target.resolve().parent == log_dir.resolve(),
    )


def _pickles(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _name(category: Any) -> Any:
    return tuple(map(_name, category)) if isinstance(category, tuple) else f"{category.__module__}.{category.__name__}"


class _ByName(type):
    """Matches a warning class by name, so that a filter does not make the rank import the library that defines it."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_name(base) == _name(cls) for base in other.__mro__)


def _category(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_category, name))
    module, _, last = name.rpartition(".")
    return getattr(sys.modules.get(module), last, None) or _ByName(last, (Warning,), {"__module__": module})
