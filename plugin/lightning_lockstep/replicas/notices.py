"""Warnings that are given once."""

import warnings

from lightning_lockstep.errors import LockstepWarning


class Notices:
    def __init__(self) -> None:
        self._given: set[object] = set()

    def warn(self, key: object, message: str) -> None:
        """Warn, unless a warning with this key has been given."""
        if key not in self._given:
            self._given.add(key)
            warnings.warn(message, LockstepWarning, stacklevel=2)
