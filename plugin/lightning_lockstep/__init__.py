"""Data-parallel strategies for PyTorch Lightning. Importing the package registers their names."""

from lightning_lockstep.errors import LockstepError, LockstepWarning

__all__ = ["LockstepError", "LockstepWarning"]
