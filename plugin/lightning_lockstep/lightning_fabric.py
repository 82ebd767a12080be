"""The strategy for `lightning_fabric.Fabric`."""

# The mixin is type-checked against `lightning.fabric`, whose classes mypy cannot know to be twins of these.
# mypy: disable-error-code="misc"

from lightning_fabric.strategies import STRATEGY_REGISTRY, DDPStrategy

from lightning_lockstep.strategies.fabric import FabricMixin

__all__ = ["LockstepStrategy"]


class LockstepStrategy(FabricMixin, DDPStrategy):
    """`lightning_lockstep.fabric.LockstepStrategy` for the stand-alone package `lightning_fabric`."""


LockstepStrategy.register_strategies(STRATEGY_REGISTRY)
