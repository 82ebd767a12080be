"""Data-parallel strategies for PyTorch Lightning. Importing the package registers their names."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_lockstep.adapters.trainer.compatibility import explain_other_namespace
from lightning_lockstep.errors import LockstepError, LockstepWarning
from lightning_lockstep.strategies.data_parallel import DataParallelStrategy
from lightning_lockstep.strategies.lockstep import LockstepStrategy
from lightning_lockstep.strategies.parameter_server import ParameterServerStrategy

__all__ = ["DataParallelStrategy", "LockstepError", "LockstepStrategy", "LockstepWarning", "ParameterServerStrategy"]

DataParallelStrategy.register_strategies(StrategyRegistry)
LockstepStrategy.register_strategies(StrategyRegistry)
explain_other_namespace()
