"""Joining and leaving RPC."""

import os

import pytest
import torch.distributed as dist
from torch.distributed import rpc

from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.parameter_server import wire
from tests.ranks import run_ranks


def meet(trainers):
    """A store of its own for one group, as each Trainer call has."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if dist.get_rank() == 0 else None
    port = [store and store.port]
    dist.broadcast_object_list(port)
    return store, wire.RpcGroup("127.0.0.1", port[0], trainers, True, 20)


def ranks_that_answer(rpc_group):
    wire.join(rpc_group, dist.get_rank())
    answers = [rpc.rpc_sync(rpc_group.name(rank), os.getenv, ("RANK",)) for rank in range(rpc_group.trainers + 1)]
    wire.leave(together=True)
    dist.barrier()
    return answers


def test_groups_form_one_after_another_without_a_message():
    def job():
        sent, send = [], rpc.api._invoke_rpc
        rpc.api._invoke_rpc = lambda to, function, *args: sent.append(function) or send(to, function, *args)
        answers = []
        for _ in range(5):
            _store, rpc_group = meet(2)
            answers.append(ranks_that_answer(rpc_group))
        return answers, set(sent) == {os.getenv}

    assert run_ranks(job, 3, timeout_s=60) == [([["0", "1", "2"]] * 5, True)] * 3


def test_a_failed_join_leaves_rpc_free_for_the_next():
    def give_up():
        if rpc.api._is_current_rpc_agent_set():
            raise RankFailedError("The server is gone.")

    def job():
        _first, rpc_group = meet(2)
        if dist.get_rank() < 2:
            with pytest.raises(RankFailedError, match="gone"):
                wire.join(rpc_group, dist.get_rank(), give_up)
        wire.require_rpc()
        dist.barrier()
        _second, rpc_group = meet(2)
        return ranks_that_answer(rpc_group)

    assert run_ranks(job, 3, timeout_s=60) == [["0", "1", "2"]] * 3
