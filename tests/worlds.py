"""A world without a Trainer, for the ranks of `tests.ranks`."""

import os
from datetime import timedelta

import torch

from lightning_lockstep.job import interfaces
from lightning_lockstep.job.lifetime import open_world


def open_world_from_env(*, backend=None, init_method=None, timeout_s=120):
    """`open_world` for CPU ranks of one machine that were started with torchrun's variables."""
    return open_world(
        rank=int(os.environ.get("RANK", 0)),
        size=int(os.environ.get("WORLD_SIZE", 1)),
        device=torch.device("cpu"),
        backend=backend,
        init_method=init_method,
        timeout=timedelta(seconds=timeout_s),
        address=os.environ.get("MASTER_ADDR", interfaces.LOOPBACK),
        port=int(os.environ.get("MASTER_PORT", 0)),
        one_machine=True,
        node_rank=int(os.environ.get("NODE_RANK", 0)),
    )
