"""Checking for the `experiments` extra, since the commands are installed even without it."""

import sys
from importlib.util import find_spec

_PACKAGES = {"matplotlib": "matplotlib", "rich": "rich", "sklearn": "scikit-learn"}


def require_extra() -> None:
    """Exit with the command that installs the `experiments` extra, unless it is installed."""
    missing = [package for module, package in _PACKAGES.items() if find_spec(module) is None]
    if missing:
        sys.exit(
            f'This command needs the "experiments" extra. Install it with `pip install ".[experiments]"` in a clone '
            f"of Lockstep, or add what is missing: `pip install {' '.join(missing)}`."
        )
