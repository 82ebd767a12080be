"""How the calling program was started, and whether it can be run again to make more ranks."""

import multiprocessing.process
import os
import sys
import threading
from pathlib import Path
from typing import Any

from lightning_lockstep import callers

# Programs that run the user's code among much else, which a second run would repeat.
_HOST_PROGRAMS = {
    *("_pytest", "unittest", "doctest", "IPython", "ipykernel", "marimo", "submitit", "streamlit", "code"),
    "optuna",  # In a second run, a search would draw other trials.
}


def is_plain_script() -> bool:
    """Whether running the same command again leads to this same call, and to nothing that must happen only once."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if not script or hasattr(sys, "ps1") or not (os.path.isfile(script) or main_module()):
        return False
    if script.startswith(("/dev/", "/proc/")):
        return False
    if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process():
        return False
    if (hydra := hydra_settings()) and hydra.mode and hydra.mode.name == "MULTIRUN":
        return False
    # A program that is run by `python -m` has the module name `__main__`, so it is known by its `__package__`.
    names = (str(frame.f_globals.get("__package__") or callers.module_of(frame)) for frame in callers.frames())
    return not any(name.partition(".")[0] in _HOST_PROGRAMS for name in names)


def main_module() -> str | None:
    """The name after `python -m`."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec.name if spec and spec.name != "__main__" else None


def start_folder() -> str:
    """The folder in which the command was typed. A copy that starts there repeats the script's changes of folder.

    The folder at our own import would not do: LightningCLI imports each `class_path` inside its config file's folder.
    """
    script = getattr(sys.modules["__main__"], "__file__", "")
    typed = sys.argv[0]
    if typed in sys.orig_argv and script.endswith(os.sep + typed):
        return script.removesuffix(typed)  # Python put the folder before a relative path as it started
    # Python keeps no other record of that folder. The earliest is from when torch imported multiprocessing.
    present = hydra.runtime.cwd if (hydra := hydra_settings()) else os.getcwd()
    earliest = multiprocessing.process.ORIGINAL_DIR or present  # type: ignore[attr-defined]
    # A shell leaves its folder in PWD. Any other parent leaves an old value, so PWD may only choose between the two.
    if "PWD" in os.environ and (shell_folder := os.path.realpath(os.environ["PWD"])) in (earliest, present):
        return shell_folder
    # A script that has gone down into a folder will do so again. Otherwise copies start where `ddp` starts them.
    return earliest if Path(present).is_relative_to(earliest) else present


def hydra_settings() -> Any:
    """The `hydra` node of the running Hydra job's config, or None. A program without Hydra need not install it."""
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module and module.HydraConfig.initialized() else None


def hydra_output_folder() -> Path | None:
    if (hydra := hydra_settings()) and (folder := getattr(hydra.runtime, "output_dir", None)):
        return Path(folder)
    return None
