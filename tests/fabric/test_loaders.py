"""Reading a loader with a sampler binds no other rank, and gives all of them one order."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from lightning_lockstep.adapters.fabric import draws
from lightning_lockstep.errors import PartedWaysError
from tests.adapters.test_loader_habits import Curriculum, ReadsAhead, in_a_thread
from tests.fabric.loops import alone, launched, on_ranks, set_up, step
from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, collectives_so_far, loader, notices, plain, rank, weights


def test_rank_0_may_peek_alone():
    def loop(fabric, batch_size):
        draws._PATIENCE_S = 0.2
        (model, optimizer), seen = set_up(fabric), []
        in_order, shuffled = fabric.setup_dataloaders(loader(13, batch_size), loader(13, batch_size, shuffle=True))
        own = fabric.setup_dataloaders(loader(13, batch_size, sampler=DistributedSampler(range(13), 2, rank())))
        with notices() as told:
            for batches, meets in itertools.product((in_order, shuffled, own), (False, True)):
                if fabric.is_global_zero:
                    next(iter(batches))
                if meets:
                    fabric.barrier()
                seen.append([])
                for ids in batches:
                    seen[-1] += [] if fabric.strategy.is_standing_in else ids.tolist()
                    step(fabric, model, optimizer, ids)
        return seen, told

    (first, told), (second, _) = on_ranks(loop, 2)
    assert [sorted(mine + theirs) for mine, theirs in zip(first, second, strict=True)] == [list(range(13))] * 6
    assert ["repeats the order of its last pass" in text for text in told] == [True]


def test_the_order_is_one_process_s_whatever_the_other_ranks_draw():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        generator = torch.Generator().manual_seed(fabric.global_rank)
        lazy = Curriculum(draws=True)
        for options in (
            {"shuffle": True},
            {"shuffle": True, "generator": generator},
            {"sampler": WeightedRandomSampler(range(1, 24), 23)},
            {"sampler": lazy},
        ):
            batches = fabric.setup_dataloaders(loader(46, batch_size, **options))
            torch.manual_seed(7 + fabric.global_rank)
            if "generator" not in options:
                next(iter(batches))
            for _ in range(2):
                for index, ids in enumerate(batches):
                    step(fabric, model, optimizer, ids)
                    lazy.level = index % 2
        return weights(model)

    assert_all_equal(on_ranks(loop, 2), alone(loop, 4))


def test_an_evaluation_makes_no_collective():
    def loop(fabric, batch_size):
        own = loader(13, batch_size, sampler=DistributedSampler(range(13), 2, rank()))
        loaders = fabric.setup_dataloaders(loader(15, batch_size, shuffle=True), own)
        before = collectives_so_far()
        with torch.no_grad():
            seen = [torch.cat(list(batches)).tolist() for batches in loaders[:1]]
        seen.append([i for ids in loaders[1] for i in ids.tolist() if not fabric.strategy.is_standing_in])
        return seen, collectives_so_far() - before

    (first, cost), (second, _) = on_ranks(loop, 2, transport="distributed")
    assert [sorted(mine + theirs) for mine, theirs in zip(first, second, strict=True)] == [[*range(15)], [*range(13)]]
    assert cost == 0


def test_a_thread_may_read_ahead():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        batches = fabric.setup_dataloaders(loader(15, batch_size, shuffle=True))
        torch.manual_seed(fabric.global_rank)
        for _ in range(3):
            for ids in in_a_thread(batches):
                step(fabric, model, optimizer, ids)
        batches = fabric.setup_dataloaders(ReadsAhead(torch.arange(15), batch_size, shuffle=True))
        for _ in range(10):
            for ids in batches:
                step(fabric, model, optimizer, ids)
        return weights(model)

    assert_all_equal(on_ranks(loop, 2), alone(loop, 4))


def test_a_distributed_sampler_s_padding_does_not_count():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        for ids in fabric.setup_dataloaders(loader(9, 2, sampler=DistributedSampler(range(9), 2, rank(), False))):
            step(fabric, model, optimizer, ids)
        return weights(model)

    assert_all_equal(on_ranks(loop, 2), plain(Toy(), loader(9, 4)))


def test_an_unseeded_sampler_stops_before_the_first_update():
    class Unseeded(Curriculum):
        def __iter__(self):
            return iter(random.Random(rank()).sample(range(23), 23))

    def work():
        model, optimizer = set_up(fabric := launched())
        before = weights(model)
        with pytest.raises(PartedWaysError, match="the sampler gives the ranks different orders"):
            step(fabric, model, optimizer, next(iter(fabric.setup_dataloaders(loader(23, sampler=Unseeded())))))
        return torch.equal(weights(model), before)

    assert run_ranks(work) == [True, True]


def test_a_loop_that_is_left_has_step_times():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        for ids in itertools.islice(fabric.setup_dataloaders(loader(23, batch_size)), 3):
            step(fabric, model, optimizer, ids)
        return fabric.strategy.step_times

    first, second = on_ranks(loop, 2)
    assert first == second
    assert [times["backward"] > 0 for times in first] == [True, True]
