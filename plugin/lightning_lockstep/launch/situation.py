"""Whether the calling program can be run again to make more ranks."""

import multiprocessing
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

# Programs that run the user's code among much else, which a second run would repeat.
_HOSTS = {"_pytest", "unittest", "doctest", "IPython", "ipykernel", "marimo", "submitit", "streamlit", "code"}
# In a second run, a search would draw other trials.
_HOSTS |= {"optuna"}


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
    callers = (
        str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__"))
        for frame, _ in traceback.walk_stack(None)
    )
    return not any(name.partition(".")[0] in _HOSTS for name in callers)


def main_module() -> str | None:
    """The name after `python -m`."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec.name if spec and spec.name != "__main__" else None


def hydra_settings() -> Any:
    """The `hydra` node of the running Hydra job's config, or None. A program without Hydra need not install it."""
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module and module.HydraConfig.initialized() else None


def hydra_output_folder() -> Path | None:
    if (hydra := hydra_settings()) and (folder := getattr(hydra.runtime, "output_dir", None)):
        return Path(folder)
    return None
