"""Ranks made by running the script again, as Lightning's `ddp` makes them."""

import os
import subprocess
import sys

from lightning_lockstep.launch.situation import hydra_output_folder, hydra_settings, main_module, start_folder

_LEADER_VARIABLE = "LOCKSTEP_LEADER_PID"

# The process that started this one as a rank. The variable is removed, since our own children are not its ranks.
leader_pid = int(os.environ.pop(_LEADER_VARIABLE, 0)) or None


def start_copy(environment: dict[str, str], rank: int) -> subprocess.Popen[bytes]:
    module = main_module()
    folder = start_folder()
    target = ["-m", module] if module else [_script_path(folder)]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    arguments = _with_hydra_overrides(sys.argv[1:], rank) if hydra_output_folder() else _arguments()
    return subprocess.Popen(
        [sys.executable, *flags, *target, *arguments],
        env={**os.environ, **environment, _LEADER_VARIABLE: str(os.getpid())},
        cwd=folder,
    )


def _script_path(folder: str) -> str:
    main = sys.modules["__main__"]
    path = os.path.join(folder, main.__file__ or "")
    return os.path.dirname(path) if main.__spec__ else path  # a folder or a zip file that holds __main__.py


def _arguments() -> list[str]:
    """The arguments as they were given, since the script will make its edits to `sys.argv` again."""
    names = {sys.argv[0], main_module(), (main_module() or "").removesuffix(".__main__")}
    for index, word in enumerate(sys.orig_argv[1:], 1):
        if word in names:
            return sys.orig_argv[index + 1 :]
    return sys.argv[1:]


def _with_hydra_overrides(arguments: list[str], rank: int) -> list[str]:
    """Keep the copy in this job's folder, with a log of its own and without a second `.hydra`."""
    from omegaconf import OmegaConf

    config = hydra_settings()
    folder = str(hydra_output_folder()).replace("'", r"\'")
    added = [f"hydra.run.dir='{folder}'", "hydra.output_subdir=null"]
    if OmegaConf.select(config, "job_logging.handlers.file.filename"):
        added.append(f"hydra.job_logging.handlers.file.filename='{folder}/rank_{rank}.log'")
    # Hydra wants all overrides side by side, and the last one wins.
    given = {*config.overrides.task, *config.overrides.hydra}
    after = max((index + 1 for index, word in enumerate(arguments) if word in given), default=0)
    return [*arguments[:after], *added, *arguments[after:]]
