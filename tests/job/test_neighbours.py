"""Groups that are too large for every rank to be connected to every other."""

import os
import signal

import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.job import neighbours
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, collectives_so_far, fitted, loader, plain, rank
from tests.worlds import open_world_from_env

SIZE = 11


def sockets():
    return len(psutil.Process().net_connections("tcp"))


def test_a_rank_among_512_has_17_neighbours():
    assert {len(neighbours.of(each, 512)) for each in range(512)} == {17}


def test_no_collective_of_ours_connects_ranks_that_are_not_neighbours():
    def work():
        world = open_world_from_env()
        world.new_group()  # by now rank 0's store has all its clients
        before = sockets()
        agreement = Agreement.of(world, "distributed")
        counts = [sockets() - before]
        flat = torch.tensor([rank() / 7, 1.0], dtype=torch.float64)
        neighbours.add_up(agreement.group("agreement"), flat)
        assert agreement.exchange("test", bytes(600 + rank())) == [bytes(600 + each) for each in range(SIZE)]
        assert [agreement.broadcast_object("test", bytes(600 + rank()), each) for each in range(SIZE)] == [
            bytes(600 + each) for each in range(SIZE)
        ]
        group, long = agreement.group("agreement"), torch.ones(SIZE, 100_000)
        dist.all_reduce(long, group=group)
        dist.reduce_scatter(torch.empty(100_000), list(long), group=group)
        group._allgather_base(long.view(-1), torch.ones(100_000)).wait()
        counts.append(sockets() - before)
        agreement.exchange("test")
        return flat, counts, os.environ.get("TORCH_GLOO_LAZY_INIT")

    sums, counts, settings = zip(*run_ranks(work, SIZE), strict=True)
    assert_all_equal(sums, torch.tensor([55 / 7, SIZE], dtype=torch.float64))
    assert counts == ([len(neighbours.of(0, SIZE)) + 1] * 2,) * SIZE  # and the group's listener
    assert settings == (None,) * SIZE


@pytest.mark.parametrize("size", [4, SIZE])
def test_a_fit_on_a_large_group_is_one_processs(size):
    def work():
        neighbours.MOST_IN_SMALL_GROUP = 3
        return fitted(Toy(), loader(6 * size + 3), {"transport": "distributed"})

    assert_all_equal(run_ranks(work, size), plain(Toy(), torch.arange(6 * size + 3).split(2 * size)))


def test_all_ranks_of_a_large_group_name_the_one_that_died():
    class Dies(Toy):
        def on_train_batch_end(self, outputs, ids, index):
            if (rank(), index) == (5, 2):
                os.kill(os.getpid(), signal.SIGKILL)

    outcomes = try_ranks(lambda: fitted(Dies(), loader(10 * SIZE), {"transport": "distributed"}), SIZE)
    del outcomes[5]
    assert all("Rank 5" in (outcome.error or outcome.output) for outcome in outcomes)


def test_long_messages_that_are_equal_on_all_ranks_do_not_travel():
    def work():
        agreement, costs = Agreement.of(open_world_from_env(), "distributed"), []
        for messages in ([bytes(9000)] * 3, [bytes(9000)] * 2 + [bytes(8999) + b"!"]):
            before = collectives_so_far()
            assert agreement.exchange("test", messages[rank()]) == messages
            costs.append(collectives_so_far() - before)
        return costs

    assert run_ranks(work, 3) == [[1, 2]] * 3


def test_all_ranks_stop_when_one_dies_before_a_large_group_is_connected():
    def work():
        neighbours.MOST_IN_SMALL_GROUP = 3
        world = open_world_from_env()
        if rank() == 2:
            neighbours.connect = lambda group: os.kill(os.getpid(), signal.SIGKILL)
        world.new_group()

    outcomes = try_ranks(work, 4, timeout_s=25)
    del outcomes[2]
    assert all("Rank 2" in (outcome.error or outcome.output) for outcome in outcomes)
