"""The agreement and the sums, without a Trainer."""

import time

import pytest
import torch

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import FlatLayout
from lightning_lockstep.comm.shared_transport import SharedMemoryTransport
from lightning_lockstep.comm.transport import DistributedTransport
from tests.ranks import run_ranks, try_ranks
from tests.toys import TRANSPORTS
from tests.worlds import open_world_from_env


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_records_of_any_sizes_arrive_whole_and_in_rank_order(transport):
    def exchange():
        agreement = Agreement.of(open_world_from_env(), transport)
        assert agreement.in_shared_memory == (transport == "shared_memory")
        for turn, size in enumerate([0, 1, 490, 131_050, 400_000] * 3 + [3] * 500):
            records = [bytes([(turn + rank) % 256]) * (size * rank) for rank in range(3)]
            assert agreement.exchange("test", records[agreement.rank]) == records
        view = torch.arange(10**6, dtype=torch.bfloat16)[2:4]
        return agreement.gather_objects("test", {"view": view, "flags": torch.ones(agreement.rank, 0) > 0})

    for gathered in run_ranks(exchange, 3):
        assert [each["flags"].shape[0] for each in gathered] == [0, 1, 2]
        assert gathered[0]["view"].tolist() == [2, 3]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ranks_that_come_from_different_calls_are_told_so(transport):
    def exchange():
        agreement = Agreement.of(open_world_from_env(), transport)
        agreement.exchange(("saving", "fetching")[agreement.rank])

    for outcome in try_ranks(exchange):
        assert all(word in outcome.error for word in ("PartedWaysError", "saving", "fetching"))


def tensors_of(rank):
    generator = torch.Generator().manual_seed(rank)
    shapes = [(3,), (300_007,), (), (50, 30, 9, 9), (0,), (70_001,)]
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    tensors[3] = tensors[3].contiguous(memory_format=torch.channels_last)
    return tensors


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", ["inline", "background", "distributed"])
def test_sums_are_right_equal_on_all_ranks_and_leave_unwanted_tensors_alone(kind, size):
    def add():
        agreement = Agreement.of(open_world_from_env())
        shared = kind != "distributed"
        transport = (
            SharedMemoryTransport(agreement, kind == "background") if shared else DistributedTransport(agreement)
        )
        total, wanted = transport.new_sum(FlatLayout(tensors_of(0))), [0, 1, 2, 3, 4]
        for _ in range(3):
            tensors = tensors_of(agreement.rank)
            total.fill([None if (i, agreement.rank) == (1, size - 1) else t for i, t in enumerate(tensors)], 0.5)
            total.launch()
            agreement.exchange("test")
            assert total.complete(wanted, check=True)
            agreement.exchange("test")
            total.deliver(wanted, tensors[:5])
            agreement.exchange("test")
        transport.close()
        return tensors

    results = run_ranks(add, size)
    for index in range(5):
        expected = sum(tensors_of(rank)[index] for rank in range(size - (index == 1))) / 2
        torch.testing.assert_close(results[0][index], expected)
        assert all(torch.equal(result[index], results[0][index]) for result in results)
    assert all(torch.equal(result[5], tensors_of(rank)[5]) for rank, result in enumerate(results))


def test_two_ranks_can_abandon_a_sum_that_their_threads_have_yet_to_add():
    """They do so when a backward raises on both, and the user's code catches that and runs another."""

    def add():
        agreement = Agreement.of(open_world_from_env())
        transport = SharedMemoryTransport(agreement, background=True)
        total = transport.new_sum(FlatLayout([torch.empty(100)]))
        time.sleep(0.3 * agreement.rank)
        for value in (100.0, 1.0):
            total.fill([tensor := torch.full((100,), value + agreement.rank)], 0.5)
            total.launch()
        agreement.exchange("test")
        total.complete([0], check=True)
        agreement.exchange("test")
        total.deliver([0], [tensor])
        transport.close()
        return tensor.unique().tolist()

    assert run_ranks(add, 2) == [[1.5]] * 2
