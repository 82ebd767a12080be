"""The strategy for `lightning.fabric.Fabric`."""

from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy

from lightning_lockstep.strategies.fabric import FabricMixin

__all__ = ["LockstepStrategy"]


class LockstepStrategy(FabricMixin, DDPStrategy):
    """Runs a Fabric loop on N ranks. After `fabric.backward`, the gradients are those of one process.

    `Fabric(strategy="lockstep")` is this class with its defaults. It takes the arguments of Fabric's `DDPStrategy`, and
    those of the Trainer's `lightning_lockstep.LockstepStrategy` except `loss_weight`, `on_oom`, `rescue_dir`,
    `gather_predictions` and `shard_optimizer=True`.
    """


LockstepStrategy.register_strategies(STRATEGY_REGISTRY)
