"""Data-parallel strategies for PyTorch Lightning. Importing the package registers their names."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_lockstep.errors import LockstepError, LockstepWarning
from lightning_lockstep.strategies.data_parallel import DataParallelStrategy

__all__ = ["DataParallelStrategy", "LockstepError", "LockstepWarning"]

DataParallelStrategy.register_strategies(StrategyRegistry)
