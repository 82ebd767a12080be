"""The caller's logging configuration and warning filters, rebuilt in a rank."""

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
class _Handler:
    """Handlers hold locks and streams, so they travel as a description. `target` is a stream's name or a path."""

    level: int
    formatter: logging.Formatter | None
    filters: list[Any]
    target: str | Path | None = None
    in_job_folder: bool = False
    custom: tuple[type[logging.Handler], dict[str, Any]] | None = None

    def build(self, log: Path | None) -> logging.Handler:
        handler: logging.Handler
        if self.custom is not None:
            kind, attributes = self.custom
            handler = kind.__new__(kind)
            logging.Handler.__init__(handler)
            vars(handler).update(attributes)
        elif isinstance(self.target, Path):
            # The file belongs to the caller, so a rank only appends to it and never rotates it.
            handler = logging.FileHandler(log if self.in_job_folder and log else self.target, "a", "utf-8", delay=True)
        elif self.target is not None:
            handler = logging.StreamHandler(getattr(sys, self.target))
        else:
            handler = logging.NullHandler()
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
    handlers: list[_Handler] | None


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
            logger.level, logger.propagate, logger.disabled = described.level, described.propagate, described.disabled
            if described.handlers is not None:
                logger.filters = described.filters
                logger.handlers = [handler.build(log) for handler in described.handlers]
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
    handlers = [_describe_handler(handler, log_dir) for handler in logger.handlers]
    # The rank's log gets all that the rank prints, so what reaches the console is in it already.
    printed = [handler.level for handler in handlers if isinstance(handler.target, str) and not handler.filters]
    handlers = [h for h in handlers if not (h.in_job_folder and any(level <= h.level for level in printed))]
    return _Logger(logger.level, logger.propagate, logger.disabled, list(filter(_pickles, logger.filters)), handlers)


def _describe_handler(handler: logging.Handler, log_dir: Path | None) -> _Handler:
    stream = getattr(handler, "stream", None)
    path = getattr(handler, "baseFilename", None)
    if isinstance(handler, logging.NullHandler) or isinstance(stream, io.StringIO) or path == os.devnull:
        return _Handler(handler.level, None, [])
    formatter = handler.formatter if _pickles(handler.formatter) else None
    described = _Handler(handler.level, formatter, list(filter(_pickles, handler.filters)))
    attributes = {name: value for name, value in vars(handler).items() if name != "lock"}
    if path is not None:
        described.target = Path(path)
        described.in_job_folder = log_dir is not None and Path(path).resolve().parent == Path(log_dir).resolve()
    elif type(handler) is not logging.StreamHandler and _pickles((type(handler), attributes)):
        described.custom = type(handler), attributes
    else:
        # A handler that cannot be rebuilt ends up here too, so that its records are printed and not lost.
        described.target = "stdout" if stream in (sys.stdout, sys.__stdout__) else "stderr"
    return described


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
