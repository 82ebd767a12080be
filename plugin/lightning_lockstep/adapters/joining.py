"""Opening the world from a strategy's settings and its cluster environment."""

import logging
import os
from typing import Any

from torch.distributed.constants import default_pg_timeout

from lightning_lockstep.adapters.launching import chosen_port, current_call
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job.lifetime import current_world, open_world
from lightning_lockstep.job.world import World
from lightning_lockstep.launch import worker_processes
from lightning_lockstep.launch.cores import share_cores
from lightning_lockstep.launch.worker_processes import WorkerProcesses

log = logging.getLogger("lightning.pytorch.lockstep")


def follow_torchrun(strategy: Any) -> None:
    """With `--nnodes=MIN:MAX` the number of machines changes from one start to the next, so no script can know it."""
    environment = strategy.cluster_environment
    if not isinstance(environment, namespace_of(strategy).environments.TorchElasticEnvironment):
        return
    nodes, rest = divmod(environment.world_size(), strategy.num_processes or 1)
    if nodes != strategy.num_nodes and not rest and os.environ.get("LOCAL_WORLD_SIZE") == str(strategy.num_processes):
        if environment.global_rank() == 0:
            log.info("Lockstep: torchrun has started %d node(s), so num_nodes is not %d.", nodes, strategy.num_nodes)
        strategy.num_nodes = nodes


def join_world(strategy: Any, init_method: str | None) -> World:
    """All ranks call this, once the Trainer's or Fabric's strategy has set their ranks."""
    environment = strategy.cluster_environment
    call = current_call()
    ranks = call.ranks if call else WorkerProcesses("external")
    size, port = strategy.world_size, chosen_port(environment)
    already_open = current_world()
    if (
        already_open is None
        and not port
        and size > 1
        and init_method in (None, "env://")
        and not worker_processes.has_group()
    ):
        raise ConfigurationError(
            f"The {size} ranks were not all started by this process, so they cannot agree on a free port. "
            "Set MASTER_ADDR and MASTER_PORT to the same values for all of them, or pass `init_method`."
        )
    listener = ranks.take_listener()
    if listener and init_method not in (None, "env://"):
        listener.close()
        listener = None
    world = open_world(
        rank=strategy.global_rank,
        size=size,
        device=strategy.root_device,
        backend=strategy.process_group_backend,
        init_method=init_method,
        timeout=strategy._timeout or default_pg_timeout,
        address=environment.main_address,
        port=port,
        one_machine=strategy.num_nodes == 1,
        node_rank=strategy.node_rank,
        listener=listener,
        children=ranks.children,
        leader_pid=ranks.leader_pid,
        lasts_for_job=ranks.lasts_for_job,
    )
    if world is not already_open:
        share_cores(world)
    if call is not None:
        call.enter(world)
    return world
