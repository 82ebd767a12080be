"""Telling the user something once, rather than once a rank and step."""

import warnings

from lightning_lockstep import callers
from lightning_lockstep.errors import LockstepWarning


def warn(rank: int, message: str) -> None:
    """Warn of something that all ranks have found out together. Only rank 0 shows the warning."""
    if rank == 0:
        # Lightning prints a warning without its category if the path that it points to contains "lightning".
        paths = [frame.f_code.co_filename for frame in callers.frames()]
        level = next((level for level, path in enumerate(paths, 1) if "lightning" not in path), len(paths))
        warnings.warn(message, LockstepWarning, stacklevel=level)


class Notices:
    """Warns once for each subject during one Trainer call."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._told: set[object] = set()

    def once(self, subject: object, message: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            warn(self._rank, message)
