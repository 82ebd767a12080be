"""Named submodules on a server process, and the rest in lockstep on the trainers."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_lockstep.adapters.checkpoints.mapped_io import MappedCheckpointIO
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.trainer.parameter_server import RemoteRun
from lightning_lockstep.adapters.trainer.server_rank import ServerLauncher
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.parameter_server.placement import adopt_saved
from lightning_lockstep.parameter_server.selection import check_names
from lightning_lockstep.strategies.lockstep import LockstepMixin, LockstepStrategy


class ParameterServerMixin(LockstepMixin):
    """The code of `ParameterServerStrategy`, which the classes for both of Lightning's namespaces share."""

    strategy_name = "parameter_server"

    def __init__(self, remote: Sequence[str] | str, **options: Any) -> None:
        self.remote = check_names(remote)
        if options.get("shard_optimizer") is True:
            raise ConfigurationError(
                "shard_optimizer=True cannot be combined with a parameter server, which already holds a part of the "
                "optimizer. Leave it out."
            )
        if options.get("on_oom") == "split" or options.get("rescue_dir") is not None:
            raise ConfigurationError(
                "on_oom='split' and rescue_dir cannot be combined with a parameter server, since a rank can neither "
                "take back nor save what the server holds. Leave them out."
            )
        if options.get("shard_optimizer", "auto") == "auto":
            options["shard_optimizer"] = False
        super().__init__(**options)
        self._remote_run: RemoteRun | None = None

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """It has no string, since it cannot do without `remote`."""

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        self._launcher = ServerLauncher(self, self._start_method)

    @override
    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        if type(self.checkpoint_io) is namespace_of(self).plugins.TorchCheckpointIO:
            self.checkpoint_io = MappedCheckpointIO()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        assert self._run is not None and isinstance(self._launcher, ServerLauncher)
        self._remote_run = remote = RemoteRun(self._run.context, self.remote)
        self.precision_plugin.convert_module(self._run.context.module)  # the server gets its dtype, but not the device
        remote.open(self._launcher.site())
        super().setup(trainer)
        if self._run.is_fit:
            remote.begin_fit(self._run)

    @override
    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        if self._remote_run is not None:
            self._remote_run.adopt(self.optimizers)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._remote.follow_optimizer()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._remote.client.begin_batch()
        return super().training_step(*args, **kwargs)

    @override
    def _run_backward(self, loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._remote.backward(loss)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        with self._checkpointing():
            return super().lightning_module_state_dict()

    @override
    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        with self._checkpointing():
            return super().optimizer_state(optimizer)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        if self._remote_run is None:
            adopt_saved(self.lightning_module, self.remote, checkpoint["state_dict"])
        with warnings.catch_warnings():
            if self._remote_run is not None:  # a placeholder passes the values on, though torch takes that for a no-op
                warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            super().load_model_state_dict(checkpoint, strict)

    @override
    def teardown(self) -> None:
        remote = self._remote_run
        self._remote_run = None
        try:
            if remote is not None:
                remote.close()
        finally:
            super().teardown()

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_remote_run": None}

    @property
    def _remote(self) -> RemoteRun:
        assert self._remote_run is not None
        return self._remote_run

    def _checkpointing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._remote_run is None else self._remote_run.fetching_for_checkpoint()


class ParameterServerStrategy(ParameterServerMixin, LockstepStrategy):
    """Keeps the named submodules in one server process, which runs and updates them for all trainers.

    The Trainer's `devices` are the trainers. The server and the trainers run the code of any caller that can reach
    them, so use this only where you trust the network and the machine's other users.

    Args:
        remote: The submodules' names as in `model.named_modules()`, such as `["embedding", "decoder"]`.
        **options: The arguments of `LockstepStrategy`, except `shard_optimizer=True`, `on_oom="split"` and
            `rescue_dir`.
    """
