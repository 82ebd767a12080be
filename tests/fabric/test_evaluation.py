"""Loops without a backward, in which a rank that has no samples sits the batch out if it can."""

import functools
import itertools

import torch
from torch.utils.data import DataLoader

from lightning_lockstep import gather
from tests.fabric.loops import Net, alone, launched, on_ranks, set_up, step
from tests.ranks import run_ranks
from tests.toys import Stream, assert_all_equal, loader, notices, rank, weights


def test_each_sample_is_seen_once():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        batches, few = fabric.setup_dataloaders(loader(13, batch_size), loader(1, batch_size))
        stream, seen = fabric.setup_dataloaders(DataLoader(Stream([1, 5, 0]), batch_size)), {}
        with notices() as told:
            with torch.no_grad():
                seen["before training"] = list(batches)
            for ids in batches:
                step(fabric, model, optimizer, ids)
            with torch.inference_mode():
                seen["after training"], seen["few"], seen["stream"] = list(batches), list(few), list(stream)
                seen["limited"] = list(itertools.islice(batches, 1))
            for ids in batches:
                step(fabric, model, optimizer, ids)
        assert not told
        return {name: [i for ids in found for i in ids.tolist()] for name, found in seen.items()}, len(batches)

    by_rank, lengths = zip(*on_ranks(loop, transport="distributed"), strict=True)
    together = {name: sorted(i for seen in by_rank for i in seen[name]) for name in by_rank[0]}
    assert [*together.values()] == [[*range(count)] for count in (13, 13, 1, 6, 6)]
    assert lengths == (3, 3, 3)


def test_a_loop_that_communicates_or_is_left_gets_a_stand_in_and_a_notice():
    def communicating(fabric, batches):
        counts = (0 if fabric.strategy.is_standing_in else len(ids) for ids in batches)
        return [int(fabric.all_reduce(count, reduce_op="sum")) for count in counts]

    def left(fabric, batches):
        for index, _ in enumerate(batches):
            if index == 2:
                break
        fabric.strategy.gather_objects(None)
        return index, len(list(batches))

    def work():
        results = []
        for loop in (communicating, left):
            fabric = launched()
            with notices() as told, torch.no_grad():
                results.append(loop(fabric, fabric.setup_dataloaders(loader(13))))
            assert ["counts that batch twice" in text for text in told] == [True] * (rank() == 0)
        return results

    assert run_ranks(work, 3) == [[[6, 6, 1], (2, steps)] for steps in (3, 2, 2)]


def test_padding_gives_every_rank_every_batch():
    def loop(fabric, batch_size):
        with torch.no_grad():
            return [len(ids) for ids in fabric.setup_dataloaders(loader(9, batch_size))]

    assert on_ranks(loop, 2, last_batch="pad") == [[2, 2, 1]] * 2


def test_one_rank_can_evaluate_alone_on_a_loader_that_is_not_sharded():
    def loop(fabric, batch_size):
        (model, optimizer), seen = set_up(fabric), []
        batches = fabric.setup_dataloaders(loader(13, batch_size))
        whole = fabric.setup_dataloaders(loader(5), use_distributed_sampler=False)
        for ids in batches:
            step(fabric, model, optimizer, ids)
            if fabric.is_global_zero:
                with torch.no_grad():
                    seen = torch.cat([model(ids) for ids in whole])
        return weights(model), seen

    (by_rank, seen), (expected, errors) = zip(*on_ranks(loop), strict=True), alone(loop, 6)
    assert_all_equal(by_rank, expected)
    torch.testing.assert_close(seen[0], errors)


def test_fabrics_collectives_work_and_all_gather_pads_unequal_lengths():
    def loop(fabric, _):
        with fabric.rank_zero_first():
            own = torch.arange(2.0 - rank()) + 10 * rank()
        fabric.barrier()
        with notices() as told:
            gathered = fabric.all_gather({"tensor": own, "list": own.tolist()})
        assert ["padded with repeats" in text for text in told] == [True] * (rank() == 0)
        return (
            gathered["tensor"].tolist(),
            torch.stack(gathered["list"], 1).tolist(),
            fabric.all_reduce(float(rank())).item(),
            fabric.broadcast(rank(), src=1),
            fabric.strategy.gather_objects(own.tolist()),
        )

    assert on_ranks(loop, 2) == [([[0, 1], [10, 10]], [[0, 1], [10, 10]], 0.5, 1, [[0, 1], [10]])] * 2


def test_after_each_pass_gather_gives_its_outputs_once_and_in_order():
    def loop(fabric, batch_size):
        (model, optimizer), found = set_up(fabric), []
        batches, others = fabric.setup_dataloaders(loader(13, batch_size), loader(17, batch_size))
        with notices() as told:
            for has_gradients in (False, True, False):
                kept = []
                for ids in batches:
                    step(fabric, model, optimizer, ids)
                    kept.append(ids)
                found += [*gather(kept), gather(torch.cat(kept))]
                with torch.set_grad_enabled(has_gradients):
                    found.append(gather(torch.cat(list(others))))
        return [ids.tolist() for ids in found], told

    assert on_ranks(loop) == [alone(loop, 6)] * 3


def test_gradients_flow_through_all_gather():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        for ids in fabric.setup_dataloaders(loader(12, batch_size)):
            optimizer.zero_grad()
            fabric.backward(fabric.all_gather(model(ids), sync_grads=True).flatten().logsumexp(0))
            optimizer.step()
        return weights(model)

    assert_all_equal(on_ranks(loop), alone(loop, 6))


def test_a_loop_whose_batches_cannot_be_told_is_told_so():
    def reading_ahead(model, batches):
        return (model(ids + 0).mean() for ids, _ in itertools.pairwise(itertools.chain(batches, [None])))

    def summing(model, batches):
        return [sum(model(ids).mean() for ids in batches)]

    def work():
        with notices() as told:
            for losses in (reading_ahead, summing):
                fabric = launched()
                for loss in losses(fabric.setup(Net()), fabric.setup_dataloaders(loader(11))):
                    fabric.backward(loss)
        return told

    assert sum("weighted by the wrong batch's" in text for text in run_ranks(work, 2)[0]) == 2


def two_loaders_in_one_backward(fabric, batch_size, counts):
    model, optimizer = set_up(fabric)
    with notices() as told:
        for some, others in zip(*fabric.setup_dataloaders(*(loader(n, batch_size) for n in counts)), strict=True):
            optimizer.zero_grad()
            fabric.backward(model(some).mean() + model(others).mean())
            optimizer.step()
    return weights(model), told


def test_loaders_whose_shares_differ_in_one_backward_give_one_processs_weights():
    loop = functools.partial(two_loaders_in_one_backward, counts=(7, 8))
    (found, told), _ = on_ranks(loop, size=2)
    torch.testing.assert_close(found, alone(loop, 4)[0])
    assert not told


def test_a_stand_in_for_only_one_of_two_loaders_gets_a_notice():
    (_, told), _ = on_ranks(functools.partial(two_loaders_in_one_backward, counts=(5, 8)), size=2)
    assert ["combines several batches" in text for text in told] == [True]


def test_with_gradients_on_every_rank_gets_every_step():
    def loop(fabric, batch_size):
        batches = fabric.setup_dataloaders(loader(9, batch_size))
        with notices() as told:
            return len(batches), [ids.tolist() for ids in batches], told

    first, second = on_ranks(loop, 2)
    assert (first[:2], second[:2]) == ((3, [[0, 1], [4, 5], [8]]), (3, [[2, 3], [6, 7], [8]]))
    assert ["counts that batch twice" in text for text in first[2]] == [True]
