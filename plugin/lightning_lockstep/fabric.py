"""The strategy for `lightning.fabric.Fabric`."""

from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy

from lightning_lockstep.strategies.fabric import FabricMixin

__all__ = ["LockstepStrategy"]


class LockstepStrategy(FabricMixin, DDPStrategy):
    __doc__ = FabricMixin.__doc__


LockstepStrategy.register_strategies(STRATEGY_REGISTRY)
