"""One rank's shard of a loader, and what its reader loads, without any process or Trainer."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_lockstep.data.indices import checksum_of
from lightning_lockstep.data.loaders import shard_loader, shard_of
from lightning_lockstep.data.order import Draws
from lightning_lockstep.data.random_streams import RandomStreams
from lightning_lockstep.data.readers import Padding, Ranks
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.data.shard import Shard
from lightning_lockstep.data.walks import Walks

RANKS = 3


def sharded(loaders, rank, split_batches=False):
    """This rank's copy of its loader, and an agreement that answers for the ranks which have the other `loaders`."""
    options = {"partition": True, "split_batches": split_batches, "stage": "train"}
    described = [Shard(loader, None, Walks(), **options)._describe() for loader in loaders]
    agreement = SimpleNamespace(
        rank=rank,
        size=RANKS,
        world=SimpleNamespace(device=torch.device("cpu")),
        clock=SimpleNamespace(switch=lambda part: part),
        exchange=lambda name, own: described if name == "measuring a loader" else [own] * RANKS,
    )
    return shard_loader(loaders[rank], agreement, None, None, Walks(), **options), agreement


def last_steps(loaders, pads=False):
    """By rank, the last batch that it loads and how many of its samples count."""
    found = []
    for rank in range(RANKS):
        loader, agreement = sharded(loaders, rank)
        ranks = Ranks(agreement, RandomStreams(agreement), None)
        padding = Padding(always=pads, is_wanted=lambda: pads, loading=lambda plan: nullcontext())
        *_, last = SamplerReader(loader, shard_of(loader), ranks, padding, Draws, training=False, sends_order=False)
        found.append((last.batch.tolist(), last.plan.count))
    return found


@pytest.mark.parametrize(
    ("samples", "batch_size", "is_ragged"), [(12, 6, False), (11, 6, True), (12, 4, True), (24, 8, True), (12, 9, True)]
)
def test_a_split_loader_may_be_ragged_if_its_batches_do_not_divide_among_the_ranks(samples, batch_size, is_ragged):
    loader, _ = sharded([DataLoader(range(samples), batch_size)] * RANKS, 0, split_batches=True)
    assert shard_of(loader).may_be_ragged is is_ragged


def test_the_order_s_checksum_ignores_where_its_indices_are_kept():
    first, second = object(), object()
    assert checksum_of([torch.tensor(3), (first, 1)]) == checksum_of([3, (second, 1)]) != checksum_of([3, (first, 2)])


def test_a_rank_without_samples_loads_the_fullest_ranks():
    assert last_steps([DataLoader(range(11), 3)] * RANKS) == [([9, 10], 2), ([9, 10], 0), ([9, 10], 0)]


def test_a_padded_rank_repeats_its_own_samples():
    assert last_steps([DataLoader(range(11), 2)] * RANKS, pads=True) == [([6, 7], 2), ([8, 9], 2), ([10, 10], 1)]


@pytest.mark.parametrize(
    ("batch_size", "expected"),
    [(2, [([6, 9], 2), ([7, 10], 2), ([8], 1)]), (3, [([9], 1), ([10], 1), ([0], 0)])],
)
def test_a_distributed_samplers_repeat_is_left_out_or_stood_in_on(batch_size, expected):
    data = range(11)
    loaders = [
        DataLoader(data, batch_size, sampler=DistributedSampler(data, RANKS, rank, shuffle=False))
        for rank in range(RANKS)
    ]
    assert last_steps(loaders) == expected


def test_samplers_that_shard_by_a_rank_of_their_own_are_not_measured_again_unchanged():
    class OwnShard(list):
        def __init__(self, rank):
            super().__init__(range(rank, 11, RANKS))
            self.rank = rank

    loader, agreement = sharded([DataLoader(range(11), 2, sampler=OwnShard(rank)) for rank in range(RANKS)], 1)
    agreement.exchange = lambda name, own: pytest.fail("One rank alone may run this loop, so it must not exchange.")
    shard_of(loader).measure_if_changed(agreement)
    assert [batch.tolist() for batch in loader] == [[1, 4], [7, 10]]
