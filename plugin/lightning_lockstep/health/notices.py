"""Telling the user something once, rather than once a rank and step."""

import warnings

from lightning_lockstep.errors import LockstepWarning


def warn(rank: int, message: str) -> None:
    """For what all ranks find out together: rank 0 speaks."""
    if rank == 0:
        warnings.warn(message, LockstepWarning, stacklevel=3)


class Notices:
    """Warns once for each subject during one Trainer call."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._told: set[object] = set()

    def once(self, subject: object, message: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            warn(self._rank, message)
