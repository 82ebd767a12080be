"""Setting aside one of a launcher's ranks as the parameter server."""

import os
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import ClusterEnvironment
from torch.distributed.constants import default_pg_timeout
from typing_extensions import override

from lightning_lockstep.adapters.launching import chosen_port
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.trainer.launcher import LockstepLauncher
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job import stores
from lightning_lockstep.launch import server


class ServerLauncher(LockstepLauncher):
    """If the job has one rank more than the Trainer has devices, the last rank serves and the others train."""

    def __init__(self, strategy: Any, start_method: str) -> None:
        super().__init__(strategy, start_method)
        environment, trainers = strategy.cluster_environment, strategy.num_processes * strategy.num_nodes
        rank, size = _launched_place(environment)
        self._extra_rank = size == trainers + 1
        self._serves = self._extra_rank and rank == trainers
        self._init_method = strategy.options.init_method
        if self._extra_rank:
            _hide_last_rank(environment, trainers, self._serves)
            if (self._init_method or "").startswith("file://"):
                raise ConfigurationError(
                    f"init_method={self._init_method!r} cannot lead the server's rank to the trainers. Use 'env://' or "
                    f"'tcp://host:port', or start {trainers} ranks and let rank 0 start the server."
                )

    def site(self) -> server.Site:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        assert environment is not None
        one_machine = strategy.num_nodes == 1
        if self._extra_rank:  # the server may have a machine to itself
            alone = os.environ.get("GROUP_WORLD_SIZE", os.environ.get("SLURM_NNODES", "1")) == "1"
            one_machine = one_machine and alone
        point = stores.parse_init_method(
            self._init_method, environment.main_address, chosen_port(environment), one_machine
        )
        if self._extra_rank and strategy.num_nodes == 1 and not one_machine and not point.hosted_by_launcher:
            raise ConfigurationError(
                "The trainers of one machine meet on loopback, where a server on another machine cannot find them. "
                "Launch the job with torchrun, whose own store all ranks can reach."
            )
        return server.Site(point, self._extra_rank, one_machine)

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any) -> Any:
        if self._serves:
            server.serve_as_extra_rank(self.site(), self._strategy._timeout or default_pg_timeout)
            raise SystemExit(0)  # the rest of the script is for ranks that have a model and results
        if self._strategy.global_rank == 0:
            server.prepare(self.site())
        return super().launch(function, *args, trainer=trainer, **kwargs)


def _launched_place(environment: ClusterEnvironment) -> tuple[int, int]:
    """This process's rank and the job's size as its launcher gave them, whatever an earlier Trainer made of them."""
    if not environment.creates_processes_externally:
        return 0, 0
    # Lightning's default environment only repeats what the strategy told it.
    if isinstance(environment, namespace_of(environment).environments.LightningEnvironment):
        if "RANK" not in os.environ:
            return 0, 0
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 0))
    return environment.global_rank(), type(environment).world_size(environment)


def _hide_last_rank(environment: ClusterEnvironment, trainers: int, serves: bool) -> None:
    """Change the instance, because Lightning recognises SLURM by its class. The change lasts as long as the ranks."""
    own = vars(environment)
    own.update(world_size=lambda: trainers, validate_settings=lambda num_devices, num_nodes: None)
    if serves:
        own.update(local_rank=lambda: 0)  # Lightning indexes its devices with it
