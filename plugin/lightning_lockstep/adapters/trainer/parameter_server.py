"""One Trainer call with a parameter server, on one trainer."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.data_parallel import syncs_batch_norm
from lightning_lockstep.adapters.trainer.run import TrainerRun
from lightning_lockstep.errors import ConfigurationError, LockstepWarning
from lightning_lockstep.gradients import replication
from lightning_lockstep.launch.server import Session, Site
from lightning_lockstep.parameter_server import bulk
from lightning_lockstep.parameter_server.client import Client
from lightning_lockstep.parameter_server.optimizer import SplitOptimizer, take_remote_state
from lightning_lockstep.parameter_server.placement import Placement
from lightning_lockstep.parameter_server.selection import select

_IGNORED = "_ddp_params_and_buffers_to_ignore"


class RemoteRun:
    """All trainers make one together, before the model goes to its device. From `open` to `close` the server has it."""

    def __init__(self, context: Context, names: list[str]) -> None:
        self._context = context
        self._agreement = context.agreement
        self._roots = select(context.module, names)
        if context.trainer.state.fn == "fit":
            _refuse_training(context.trainer, context.module, self._roots)
        self._patches = Patches()
        self._session: Session | None = None
        self._placement: Placement | None = None
        self._early_state: dict[str, Any] = {}
        self._split: SplitOptimizer | None = None

    def open(self, site: Site) -> None:
        agreement, module = self._agreement, self._context.module
        self._session = Session(agreement, site)
        self.client = Client(agreement.world, self._session.server, self._context.trainer.strategy.barrier)
        placement = Placement(self._roots, self.client)
        replication.start_equal(agreement, placement.originals(), "Parameter", copy=False)
        if agreement.rank == 0:
            placement.send()
        agreement.exchange("sending the remote modules")
        self._placement = placement
        placement.vacate()
        if not hasattr(module, _IGNORED):
            setattr(module, _IGNORED, [])
            self._patches.defer(delattr, module, _IGNORED)
        self._patches.set(module, _IGNORED, [*getattr(module, _IGNORED), *placement.tensor_names])

    def adopt(self, optimizers: list[Any]) -> None:
        """Point optimizers that were made before this Trainer call at the placeholders, and set aside their state."""
        assert self._placement is not None
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["params"] = [self._placement.placeholder_for(parameter) for parameter in group["params"]]
            for parameter in list(optimizer.state):
                optimizer.state[self._placement.placeholder_for(parameter)] = optimizer.state.pop(parameter)
            self._early_state = take_remote_state(optimizer)

    def begin_fit(self, run: TrainerRun) -> None:
        run.marks.gradients.remote = self
        run.engine.gatherer.keep_backward_in_order()
        precision = self._context.trainer.precision_plugin
        self._patches.wrap(self._context.module, "zero_grad", self._zero_grad)
        self._patches.set(precision, "clip_grad_by_norm", lambda _, limit: self._optimizer.clip_by_norm(limit))
        self._patches.set(precision, "clip_grad_by_value", lambda _, limit: self._optimizer.clip_by_value(limit))
        self.follow_optimizer()

    def follow_optimizer(self) -> None:
        """All trainers call it between batches, since a callback may have replaced the optimizer."""
        (optimizer,) = self._context.trainer.optimizers
        optimizer = self._context.lightning.unwrapped(optimizer)
        if self._split is not None and self._split.optimizer is optimizer:
            return
        if isinstance(optimizer, self._context.lightning.optimizer._MockOptimizer):
            raise ConfigurationError("configure_optimizers returned no optimizer, so the server has none to run.")
        if self._split is not None:
            self._split.unhook()
        mode = self._context.options.on_nonfinite
        state = self._early_state
        self._early_state = {}
        self._split = SplitOptimizer(optimizer, self.client, self._context.engine, mode, state)
        self._patches.wrap(optimizer, "zero_grad", self._zero_grad)

    def backward(self, loss: torch.Tensor) -> None:
        self._optimizer.before_backward()
        local_loss = self._context.trainer.fit_loop.epoch_loop.automatic_optimization.local_loss
        if not (local_loss.is_differentiable or self._context.engine.batch.collective_outputs):
            self.client.end_batch()  # Backward would otherwise reach the step's graph from its remote calls.
        for leaf, gradient in self.client.backward(loss).items():
            leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient
            with torch.no_grad():  # the reducer's is among them
                for hook in list((leaf._post_accumulate_grad_hooks or {}).values()):
                    hook(leaf)
        self.client.gradients_are_ready = True

    def save_gradients(self) -> dict[str, torch.Tensor]:
        """A checkpoint between the batches of one update holds the gradients so far."""
        self.client.end_batch()
        self._agreement.exchange("save_checkpoint")  # after which the server has every trainer's
        gradients = self.client.fetch("accumulated") if self._agreement.rank == 0 else {}
        self._agreement.exchange("save_checkpoint")
        return gradients

    def restore_gradients(self, gradients: dict[str, torch.Tensor]) -> None:
        assert self._placement is not None
        if self._agreement.rank == 0:
            names = gradients.keys() & self._placement.tensor_names
            self.client.ask("resume_accumulating", bulk.offer({name: gradients[name] for name in names}))
        self._agreement.exchange("resuming")

    @contextmanager
    def fetching_for_checkpoint(self) -> Iterator[None]:
        """Every trainer builds the checkpoint, but only rank 0's is written, so only it needs the remote values."""
        self.client.fetches_for_state_dict = self._agreement.rank == 0
        try:
            yield
        finally:
            self.client.fetches_for_state_dict = True

    def close(self) -> None:
        """Bring the weights and optimizer state home, and end RPC. After a failure only rank 0 tries to."""
        self._patches.undo()
        if self._session is None:
            return
        world, sound = self._agreement.world, False
        weights = None
        state: dict[str, Any] = {}
        try:
            self.client.abandon()
            if self._placement is not None and not world.failed:
                weights, state = self._fetch()
            if not world.failed:
                self._agreement.exchange("leaving the parameter server")
                sound = True
        finally:
            with ExitStack() as always:
                always.callback(lambda: self._restore(weights, state))
                always.callback(self._session.close, together=sound)
                if self._placement is not None and weights is None and not sound and self._session.salvageable():
                    with suppress(RuntimeError):
                        weights, state = self._fetch()

    def _fetch(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        assert self._placement is not None
        return self._placement.fetch(), self._split.fetch_state() if self._split else {}

    def _restore(self, weights: dict[str, torch.Tensor] | None, state: dict[str, Any]) -> None:
        if self._placement is None:
            return
        restored = self._placement.restore(weights)
        if self._split is not None:
            self._split.close(restored, state)
        if weights is None and self._agreement.rank == 0:
            warnings.warn(
                f"The weights of {list(self._roots)} were lost with the parameter server, and are now NaN. "
                "Load a checkpoint, or build the model again.",
                LockstepWarning,
                stacklevel=1,
            )

    @property
    def _optimizer(self) -> SplitOptimizer:
        assert self._split is not None
        return self._split

    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._optimizer.zero_grad()
        zero_grad(*args, **kwargs)


def _refuse_training(trainer: pl.Trainer, module: pl.LightningModule, roots: dict[str, nn.Module]) -> None:
    precision, name = trainer.precision_plugin, type(module).__name__
    if not module.automatic_optimization:
        raise ConfigurationError(
            f"{name} uses manual optimization, but Distributed Autograd takes one backward through each batch's graph. "
            "Return the loss from `training_step`, or use strategy='lockstep'."
        )
    lightning = namespace_of(trainer)
    has_own_backward = lightning.is_overridden("backward", module)
    if has_own_backward or type(precision).backward is not lightning.plugins.Precision.backward:
        owner = name if has_own_backward else type(precision).__name__
        raise ConfigurationError(
            f"{owner} overrides `backward`, which Distributed Autograd has to replace. "
            "Move that code to `on_before_backward` or `on_after_backward`."
        )
    if precision.precision == "16-mixed":
        raise ConfigurationError(
            "precision='16-mixed' needs a loss scaler, which cannot reach the gradients on the parameter server. "
            "Use 'bf16-mixed' or '32-true'."
        )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, lightning.weight_copying_callbacks):
            raise ConfigurationError(
                f"{type(callback).__name__} keeps or edits a copy of all weights on each trainer, which is what a "
                "parameter server is there to avoid. Remove the callback, or use strategy='lockstep'."
            )
    for root, remote in roots.items() if syncs_batch_norm(trainer.strategy) else ():  # type: ignore[arg-type]
        if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in remote.modules()):
            raise ConfigurationError(
                f"sync_batchnorm=True cannot reach the BatchNorm in '{root}', because the parameter server runs each "
                "trainer's batch by itself. Keep that layer on the trainers."
            )
