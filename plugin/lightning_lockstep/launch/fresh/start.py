"""Starting ranks, and keeping one interpreter warm between calls."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.launch.fresh.payload import pack
from lightning_lockstep.launch.fresh.process import RankProcess
from lightning_lockstep.launch.fresh.warm_interpreter import WarmInterpreter

_WARM_VARIABLE = "LOCKSTEP_WARM"

_lock = threading.RLock()
_interpreter: WarmInterpreter | None = None


def start_ranks(
    work: Callable[..., object],
    environments: list[dict[str, str]],
    *,
    threads: int,
    roots: dict[str, object],
    log_dir: Path | None,
    descriptors: Sequence[int] = (),
) -> list[RankProcess]:
    """Run `work` once in a clean interpreter for each environment, whose variables are added to the caller's.

    Its arguments are the rank's own copies of `descriptors`. One end of a socket pair, passed in this way, makes a
    connection that no other process can reach.

    A rank exits with 0, or with 1 after printing its traceback, and dies with the calling process. What it prints goes
    to the caller's `sys.stdout` and `sys.stderr`, and to `rank_N.log` in `log_dir`. `roots` names objects that `work`
    holds, so that an error can say where something unpicklable is, as in `model.lock`.
    """
    if not environments:
        return []
    keep_warm = _keeps_warm()
    ranks: list[RankProcess] = []
    with _lock:
        try:
            _current_interpreter()  # a cold one imports while we pickle
            with pack(work, roots, log_dir) as payload:
                interpreter = _up_to_date_interpreter()
                for index, added in enumerate(environments):
                    name = added.get("RANK", added.get("LOCAL_RANK", str(index + 1)))
                    request = {
                        "environment": {**os.environ, **added},
                        "cwd": os.getcwd(),
                        "path": list(sys.path),
                        "argv": list(sys.argv),
                        "cores": os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
                        "threads": threads,
                        "log": log_dir and log_dir.absolute() / f"rank_{name}.log",
                        "payload_files": len(payload),
                    }
                    ranks.append(interpreter.fork(request, [*payload, *descriptors]))
        except BaseException:
            for rank in ranks:
                rank.kill()
                rank.wait()
            if not keep_warm:
                _stop()
            raise
        if not keep_warm:
            _retire()
    return ranks


def warm_up() -> None:
    """Have the interpreter begin its imports, for a `start_ranks` that is soon to come."""
    with _lock:
        _current_interpreter()


def replenish() -> None:
    """Between calls, replace a warm interpreter that is no longer usable. It does not wait for the new one."""
    with _lock:
        if not _keeps_warm():
            _retire()
        elif _interpreter is not None:
            _current_interpreter()


def _stop() -> None:
    """End the warm interpreter, and any ranks that it still runs. The next call starts cold."""
    global _interpreter
    with _lock:
        interpreter, _interpreter = _interpreter, None
    if interpreter is not None:
        interpreter.stop()


def _keeps_warm() -> bool:
    value = os.environ.get(_WARM_VARIABLE) or "1"
    if value.lower() not in ("0", "1", "false", "true", "off", "on", "no", "yes"):
        raise ConfigurationError(
            f"{_WARM_VARIABLE}={value!r} is neither on nor off. Set it to 1 to keep an interpreter warm, or to 0."
        )
    return value.lower() in ("1", "true", "on", "yes")


def _current_interpreter() -> WarmInterpreter:
    global _interpreter
    if _interpreter is not None and not _interpreter.is_usable():
        _retire()
    if _interpreter is None:
        _interpreter = WarmInterpreter()
    return _interpreter


def _up_to_date_interpreter() -> WarmInterpreter:
    if not _current_interpreter().is_up_to_date():
        _retire()
        _current_interpreter().is_up_to_date()  # This only waits for the new one's imports.
    return _current_interpreter()


def _retire() -> None:
    global _interpreter
    interpreter, _interpreter = _interpreter, None
    if interpreter is not None:
        interpreter.retire()


def _disown() -> None:
    """A forked child, such as a DataLoader worker, must neither use nor stop its parent's interpreter."""
    global _lock, _interpreter
    if _interpreter is not None:
        _interpreter.disown()
    _lock = threading.RLock()
    _interpreter = None


atexit.register(_stop)
os.register_at_fork(after_in_child=_disown)
