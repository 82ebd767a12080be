"""Data-parallel strategies for PyTorch Lightning. Importing the package registers their names."""

from contextlib import suppress
from importlib import import_module

from lightning.pytorch.strategies import StrategyRegistry

from lightning_lockstep import fabric as fabric
from lightning_lockstep.adapters.gather import gather
from lightning_lockstep.errors import LockstepError, LockstepWarning
from lightning_lockstep.strategies.data_parallel import DataParallelStrategy
from lightning_lockstep.strategies.lockstep import LockstepStrategy
from lightning_lockstep.strategies.parameter_server import ParameterServerStrategy
from lightning_lockstep.verification.entry import verify

__version__ = "0.2.0"

__all__ = [
    "DataParallelStrategy",
    "LockstepError",
    "LockstepStrategy",
    "LockstepWarning",
    "ParameterServerStrategy",
    "gather",
    "verify",
]

DataParallelStrategy.register_strategies(StrategyRegistry)
LockstepStrategy.register_strategies(StrategyRegistry)
# Whatever keeps `pytorch_lightning` from being imported shows in the programs that use it, and concerns no others.
with suppress(Exception):
    import_module("lightning_lockstep.pytorch_lightning")
    import_module("lightning_lockstep.lightning_fabric")
