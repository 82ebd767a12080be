"""One launched Fabric on one rank: it puts the parts of the adapter together, and takes them down again."""

import logging
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_lockstep.adapters.batch_norm import sync_batch_norm
from lightning_lockstep.adapters.fabric.loaders import ShardedLoader
from lightning_lockstep.adapters.fabric.metrics import FabricMetrics
from lightning_lockstep.adapters.fabric.models import Models
from lightning_lockstep.adapters.fabric.steps import Steps
from lightning_lockstep.adapters.namespaces import combine, namespace_of
from lightning_lockstep.adapters.options import Options
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.collectives.all_gather import PaddedAllGather
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.advice import report

log = logging.getLogger("lightning.pytorch.lockstep")

_RESOURCE = "fabric"


def open_run(fabric: Any, options: Options, agreement: Agreement) -> None:
    """All ranks call this as soon as they have met. The strategy gets a run, and any earlier Fabric's is closed."""
    resources = agreement.world.resources
    if _RESOURCE not in resources:
        agreement.world.on_close(lambda: _close(resources.get(_RESOURCE)))
    _close(resources.get(_RESOURCE))
    run = resources[_RESOURCE] = FabricRun(fabric, options, agreement)
    run.patch()


class FabricRun:
    """It lasts until the process group is closed, or another Fabric is launched."""

    def __init__(self, fabric: Any, options: Options, agreement: Agreement) -> None:
        strategy = fabric.strategy
        self.options = options
        self.notices = Notices(agreement.rank)
        self.is_open = True
        self.engine = engine = Engine(agreement, options, self.notices)
        engine.collectives.is_in_users_loop = True
        self.models = Models(engine, options, getattr(strategy.precision, "scaler", None) is not None)
        self._patches = Patches()
        self._metrics = FabricMetrics(fabric, engine, self.models, self._patches)
        engine.contributors.append(self._metrics)
        self.steps = Steps(engine, self.models, self._metrics, self.notices)
        self.all_gather = PaddedAllGather(
            agreement, engine.collectives, self.notices, lambda value: getattr(value, "requires_grad", False)
        )
        self._fabric = fabric
        self._loader_numbers = count(1)

    def patch(self) -> None:
        patches = self._patches
        fabric = self._fabric
        strategy = self._fabric.strategy
        patches.defer(self.engine.close)
        self._metrics.discover()
        strategy._peers.attach(self.engine)
        patches.defer(strategy._peers.detach)
        strategy._join_run(self)
        patches.defer(strategy._join_run, None)
        # Fabric refuses `torch.autograd.grad`, and so any gradient penalty, if a class overrides `backward`.
        patches.wrap(strategy.precision, "backward", self._backward)
        patches.wrap(fabric, "_setup_dataloader", self._set_up_loader)
        patches.wrap(fabric, "all_gather", self.all_gather.collection)

    def add_module(self, module: nn.Module) -> None:
        self.steps.restart()
        self.models.add_module(module)
        self._metrics.discover(module)
        sync_batch_norm(module, self.engine, self._patches, self.notices, all_layers=False)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.steps.restart()
        self.models.add_optimizer(optimizer)

    def prepare_to_save(self, path: object) -> bool:
        """All ranks call this, unless they have failed. Returns whether the state is fit to be written."""
        engine = self.engine
        if not engine.agreement.world.failed:
            self.steps.wake()
            engine.agreement.exchange("fabric.save")
            self.steps.check_replicas("fabric.save")
        elif engine.trains and (reason := engine.why_not_committed()):
            # Raising here would hide the failure that the script is handling.
            log.error("The checkpoint %s was not written, since %s. Earlier ones are intact.", path, reason)
            return False
        return True

    def require(self, name: str) -> None:
        """Raise if the run has been closed. `name` is what the user has called, for the message."""
        if not self.is_open:
            raise not_running(name)

    def close(self) -> None:
        if self.is_open and self.engine.agreement.rank == 0 and not self.engine.agreement.world.failed:
            report(self.steps.times.read(), self.options.print_step_times, self.engine.balancer.of_training())
        self.is_open = False
        self._patches.undo()

    def _backward(self, original: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self.steps.backward(loss, lambda share: original(share, *args, **kwargs))

    def _set_up_loader(
        self, _: object, dataloader: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        self.steps.wake()
        kind = combine(ShardedLoader, namespace_of(self._fabric).FabricDataLoader)
        device = self._fabric.device if move_to_device else None
        return kind(self, dataloader, next(self._loader_numbers), use_distributed_sampler, device)


def not_running(name: str) -> LockstepError:
    return LockstepError(
        f"{name} needs this Fabric's ranks, which are gone: they have failed or been closed, a later Fabric has been "
        "launched, or they lasted only for `fabric.launch(function)`. Use it inside that function."
    )


def _close(run: object) -> None:
    if isinstance(run, FabricRun):
        run.close()
