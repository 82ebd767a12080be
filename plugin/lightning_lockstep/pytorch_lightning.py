"""The strategy classes for `pytorch_lightning.Trainer`. They take the arguments of their namesakes."""

# The mixins are type-checked against `lightning.pytorch`, whose classes mypy cannot know to be twins of these.
# mypy: disable-error-code="misc"

from pytorch_lightning.strategies import DDPStrategy, ParallelStrategy, StrategyRegistry

from lightning_lockstep.strategies.data_parallel import DataParallelMixin
from lightning_lockstep.strategies.lockstep import LockstepMixin
from lightning_lockstep.strategies.parameter_server import ParameterServerMixin

__all__ = ["DataParallelStrategy", "LockstepStrategy", "ParameterServerStrategy"]


class LockstepStrategy(LockstepMixin, DDPStrategy):
    __doc__ = LockstepMixin.__doc__


class DataParallelStrategy(DataParallelMixin, ParallelStrategy):
    __doc__ = DataParallelMixin.__doc__


class ParameterServerStrategy(ParameterServerMixin, LockstepStrategy):
    __doc__ = ParameterServerMixin.__doc__


DataParallelStrategy.register_strategies(StrategyRegistry)
LockstepStrategy.register_strategies(StrategyRegistry)
