"""The strategy classes for `pytorch_lightning.Trainer`. They take the arguments of their namesakes."""

# The mixins are type-checked against `lightning.pytorch`, whose classes mypy cannot know to be twins of these.
# mypy: disable-error-code="misc"

from pytorch_lightning.strategies import DDPStrategy, ParallelStrategy, StrategyRegistry

from lightning_lockstep.strategies.data_parallel import DataParallelMixin
from lightning_lockstep.strategies.lockstep import LockstepMixin
from lightning_lockstep.strategies.parameter_server import ParameterServerMixin

__all__ = ["DataParallelStrategy", "LockstepStrategy", "ParameterServerStrategy"]


class LockstepStrategy(LockstepMixin, DDPStrategy):
    """`lightning_lockstep.LockstepStrategy` for the stand-alone package `pytorch_lightning`."""


class DataParallelStrategy(DataParallelMixin, ParallelStrategy):
    """`lightning_lockstep.DataParallelStrategy` for the stand-alone package `pytorch_lightning`."""


class ParameterServerStrategy(ParameterServerMixin, LockstepStrategy):
    """`lightning_lockstep.ParameterServerStrategy` for the stand-alone package `pytorch_lightning`."""


DataParallelStrategy.register_strategies(StrategyRegistry)
LockstepStrategy.register_strategies(StrategyRegistry)
