"""Loops as people write them. Each must give on three ranks what it gives in one process, without a notice."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.fabric.loops import Net, alone, launched, on_ranks, set_up, step, train
from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Stream, Toy, assert_all_equal, features, loader, notices, plain, rank, weights


def shuffled_with_adam_and_a_scheduler(fabric, batch_size):
    torch.manual_seed(1)
    model = fabric.setup_module(Net())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    batches = fabric.setup_dataloaders(loader(11, batch_size, shuffle=True))
    for _ in range(3):
        for ids in batches:
            step(fabric, model, optimizer, ids)
            scheduler.step()
    return torch.cat([weights(model), torch.rand(1)])  # the ranks' random states are still equal


def accumulated(fabric, batch_size, blocks_sync=True):
    """The last window of an epoch is cut short, and updated after the loop."""
    model, optimizer = set_up(fabric)
    batches = fabric.setup_dataloaders(loader(25, batch_size))
    for _ in range(2):
        for index, ids in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=blocks_sync and index % 3 != 2):
                fabric.backward(model(ids).mean() / 3)
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        fabric.clip_gradients(model, optimizer, max_norm=0.05)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def accumulated_with_syncs(fabric, batch_size):
    return accumulated(fabric, batch_size, blocks_sync=False)


def clipped(fabric, batch_size):
    model, optimizer = set_up(fabric)
    norms = []
    for ids in fabric.setup_dataloaders(loader(31, batch_size)):
        optimizer.zero_grad()
        fabric.backward(model(ids).mean())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        fabric.clip_gradients(model, optimizer, clip_val=0.1)
        optimizer.step()
    return torch.cat([weights(model), torch.stack(norms)])


def left_in_mid_epoch(fabric, batch_size):
    model, optimizer = set_up(fabric)
    batches = fabric.setup_dataloaders(loader(13, batch_size))
    for last in (1, 2, 0, 5):
        for index, ids in enumerate(batches):
            step(fabric, model, optimizer, ids)
            if index == last:
                break
    return weights(model)


def counted_in_steps_with_validation(fabric, batch_size):
    """It evaluates on the loader that it trains on, between fetching a batch and using it."""
    model, optimizer = set_up(fabric)
    batches = fabric.setup_dataloaders(loader(13, batch_size))
    endless, totals = (ids for _ in itertools.count() for ids in batches), []
    for _ in range(7):
        ids = next(endless)
        with torch.no_grad():
            totals.append(fabric.all_reduce(sum(model(each).sum() for each in batches), reduce_op="sum"))
        step(fabric, model, optimizer, ids)
    return torch.cat([weights(model), torch.stack(totals)])


# The next three loops keep batches or read ahead, which is exact only if the batches divide evenly.


def cycled_from_a_cache(fabric, batch_size):
    model, optimizer = set_up(fabric)
    for ids in itertools.islice(itertools.cycle(fabric.setup_dataloaders(loader(18, batch_size))), 10):
        step(fabric, model, optimizer, ids)
    return weights(model)


def fetched_before_backward(fabric, batch_size):
    model, optimizer = set_up(fabric)
    batches = iter(fabric.setup_dataloaders(loader(18, batch_size)))
    ids = next(batches)
    while ids is not None:
        loss, ids = model(ids + 0).mean(), next(batches, None)
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
    return weights(model)


def fetched_in_windows(fabric, batch_size):
    model, optimizer = set_up(fabric)
    batches = iter(fabric.setup_dataloaders(loader(30, batch_size)))
    while window := list(itertools.islice(batches, 3)):
        optimizer.zero_grad()
        for ids in window:
            fabric.backward(model(ids[:]).mean())
        optimizer.step()
    return weights(model)


def one_batch_again_and_again(fabric, batch_size):
    model, optimizer = set_up(fabric)
    ids = next(iter(fabric.setup_dataloaders(loader(2, batch_size))))
    for _ in range(5):
        step(fabric, model, optimizer, ids + 0)
    return weights(model)


def without_a_loader(fabric, batch_size):
    model, optimizer = set_up(fabric)
    for start in range(0, 36, 6):
        step(fabric, model, optimizer, torch.arange(batch_size) + start + batch_size * fabric.global_rank)
    return weights(model)


def with_an_optimizer_that_is_not_set_up(fabric, batch_size):
    model = fabric.setup(Net())
    optimizer = model.configure_optimizers()
    for ids in fabric.setup_dataloaders(loader(13, batch_size)):
        step(fabric, model, optimizer, ids)
    return weights(model)


def with_a_closure(fabric, batch_size):
    net = Net()
    model, optimizer = fabric.setup(net, torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe"))
    for ids in fabric.setup_dataloaders(loader(11, batch_size)):

        def closure(ids=ids):
            optimizer.zero_grad()
            fabric.backward(loss := model(ids).mean())
            return loss

        optimizer.step(closure)
    return weights(model)


def adversarial_with_a_gradient_penalty(fabric, batch_size):
    torch.manual_seed(fabric.global_rank)  # so `setup` has to copy rank 0's weights
    pair = nn.Linear(3, 3).double(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    (maker, for_maker), (critic, for_critic) = (fabric.setup(m, torch.optim.Adam(m.parameters(), 0.01)) for m in pair)
    for ids in fabric.setup_dataloaders(loader(25, batch_size)):
        real = features(ids).requires_grad_()
        fake, score = maker(features(ids + 50)), critic(real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        for_critic.zero_grad()
        fabric.backward((critic(fake.detach()).sigmoid() - score).mean() + slope.square().mean())
        for_critic.step()
        for_maker.zero_grad()
        fabric.backward(-critic(fake).mean())
        for_maker.step()
    return torch.cat([weights(maker), weights(critic)])


def with_a_model_added_later(fabric, batch_size):
    torch.manual_seed(fabric.global_rank)
    model, optimizer = set_up(fabric)
    batches = fabric.setup_dataloaders(loader(13, batch_size))
    for ids in batches:
        step(fabric, model, optimizer, ids)
    head, scale = fabric.setup_module(nn.Linear(1, 1).double()), nn.Parameter(torch.tensor(0.7).double())
    optimizer = fabric.setup_optimizers(torch.optim.Adam([*model.parameters(), *head.parameters(), scale], 0.1))
    for ids in batches:
        optimizer.zero_grad()
        fabric.backward((scale * head(model(ids)[:, None])).square().mean())
        optimizer.step()
    return torch.cat([weights(model), weights(head)])


def with_a_moving_average(fabric, batch_size):
    model, optimizer = set_up(fabric)
    teacher = copy.deepcopy(model)
    for ids in fabric.setup_dataloaders(loader(13, batch_size)):
        with torch.no_grad():
            target = teacher(ids) / 2
        optimizer.zero_grad()
        fabric.backward((model(ids + 1) - target).square().mean())
        optimizer.step()
        for theirs, ours in zip(teacher.parameters(), model.parameters(), strict=True):
            theirs.data.lerp_(ours.data, 0.5)
    return weights(teacher)


def with_two_loaders(fabric, batch_size):
    model, optimizer = set_up(fabric)
    first, second = fabric.setup_dataloaders(loader(11, batch_size), loader(11, batch_size))
    for some, others in zip(first, second, strict=True):
        optimizer.zero_grad()
        fabric.backward(model(some).mean() + model(others + 20).mean())
        optimizer.step()
    return weights(model)


def with_synced_batch_norm(fabric, batch_size):
    net = Net()
    net.body = nn.Sequential(net.body, (nn.SyncBatchNorm if fabric.world_size > 1 else nn.BatchNorm1d)(4).double())
    model, optimizer = set_up(fabric, net)
    for ids in fabric.setup_dataloaders(loader(14, batch_size)):
        step(fabric, model, optimizer, ids)
        step(fabric, model, optimizer, ids)
    return torch.cat([weights(model), net.body[1].running_var])


def with_workers(fabric, batch_size):
    model, optimizer = set_up(fabric)
    batches = fabric.setup_dataloaders(loader(13, batch_size, num_workers=1, persistent_workers=True))
    for last in (0, 5):
        for ids in itertools.islice(batches, last + 1):
            step(fabric, model, optimizer, ids)
    return weights(model)


def masked_and_summed(fabric, batch_size):
    """The count is made before the forward, and the second loop has no loader."""
    model, optimizer = set_up(fabric)
    for ids in fabric.setup_dataloaders(loader(12, batch_size)):
        count = (ids % 3 + 1).sum()
        optimizer.zero_grad()
        errors = model(ids)
        fabric.backward(((errors * (ids % 3 + 1)).sum() / count).sqrt() + errors.sum() / 10)
        optimizer.step()
    for start in (0, 6):
        ids = torch.arange(start, start + 6).chunk(fabric.world_size)[fabric.global_rank]
        optimizer.zero_grad()
        fabric.backward(model(ids)[ids % 4 > 0].mean())
        optimizer.step()
    assert torch._C._len_torch_function_stack() == 0
    return weights(model)


LOOPS = [
    *(train, shuffled_with_adam_and_a_scheduler, accumulated, accumulated_with_syncs, clipped, left_in_mid_epoch),
    *(counted_in_steps_with_validation, cycled_from_a_cache, fetched_before_backward, fetched_in_windows),
    *(one_batch_again_and_again, without_a_loader, with_an_optimizer_that_is_not_set_up, with_a_closure),
    *(adversarial_with_a_gradient_penalty, with_a_model_added_later, with_a_moving_average, with_two_loaders),
    *(with_synced_batch_norm, with_workers, masked_and_summed),
]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_loop_gives_what_it_gives_in_one_process(transport):
    """Each loop launches a Fabric of its own, one after the other, as in a sweep."""

    def work():
        results = {}
        for loop in LOOPS:
            print(loop.__name__)
            with notices() as told:
                results[loop.__name__] = loop(launched(transport=transport), 2)
            assert not told
        return results

    by_rank = run_ranks(work, 3)
    for loop in LOOPS:
        print(loop.__name__)
        assert_all_equal([results[loop.__name__] for results in by_rank], alone(loop, 6))


def test_one_rank_and_split_batches_give_the_same():
    assert_all_equal(on_ranks(train, 1), alone(train, 2))
    assert_all_equal(on_ranks(train, 2, split_batches=True), alone(train, 2))


def test_an_unused_layer_is_named_and_left_alone():
    def loop(fabric, batch_size):
        net = Net()
        net.unused = copy.deepcopy(net.head)
        model, optimizer = set_up(fabric, net)
        for ids in fabric.setup_dataloaders(loader(13, batch_size)):
            step(fabric, model, optimizer, ids)
        return weights(model), getattr(fabric.strategy, "unused_parameter_names", None)

    by_rank, names = zip(*on_ranks(loop), strict=True)
    assert_all_equal(by_rank, alone(loop, 6)[0])
    assert names == (["unused.weight", "unused.bias"],) * 3


def test_streams_of_unequal_lengths_count_each_sample_once():
    def loop(fabric, batch_size):
        (model, optimizer), seen = set_up(fabric), []
        for ids in fabric.setup_dataloaders(DataLoader(Stream([1, 5, 3]), batch_size)):
            step(fabric, model, optimizer, ids)
            seen += [] if fabric.strategy.is_standing_in else ids.tolist()
        return weights(model), seen

    by_rank, seen = zip(*on_ranks(loop), strict=True)
    assert_all_equal(by_rank, plain(Toy(), [[0, 1, 2, 6, 7], [3, 4, 8], [5]]))
    assert seen == ([0], [1, 2, 3, 4, 5], [6, 7, 8])


def test_shards_that_the_user_made_are_weighted_by_their_sizes():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        own = DataLoader(torch.arange(9).split([1, 5, 3])[rank()], batch_size)
        for ids in fabric.setup_dataloaders(own, use_distributed_sampler=False):
            step(fabric, model, optimizer, ids)
        return weights(model)

    assert_all_equal(on_ranks(loop), plain(Toy(), [[0, 1, 2, 6, 7], [3, 4, 8], [5]]))


def test_a_blocked_backward_sends_no_gradients():
    def loop(fabric, batch_size):
        model, _ = set_up(fabric)
        with fabric.no_backward_sync(model):
            fabric.backward(model(torch.tensor([rank()])).mean())
        return model.head.bias.grad

    for number, gradient in enumerate(on_ranks(loop, 2)):
        Toy.loss(net := Net(), torch.tensor([number])).backward()
        assert gradient == net.head.bias.grad


def test_a_plain_backward_is_averaged_at_the_update_with_a_notice():
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)
        with notices() as told:
            for ids in fabric.setup_dataloaders(loader(13, batch_size)):
                optimizer.zero_grad()
                model(ids).mean().backward()
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
        return weights(model), told

    by_rank, told = zip(*on_ranks(loop), strict=True)
    assert_all_equal(by_rank, alone(loop, 6)[0])
    assert ["do not come from fabric.backward" in text for text in told[0]] == [True]


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-10), ("bf16-mixed", 0.02)])
def test_precision_applies_to_the_model(precision, tolerance):
    def loop(fabric, batch_size):
        torch.manual_seed(0)
        net, dtypes = nn.Linear(3, 1), set()
        net.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
        for ids in fabric.setup_dataloaders(loader(13, batch_size)):
            optimizer.zero_grad()
            fabric.backward(model(features(ids).float()).double().square().mean())
            optimizer.step()
        assert dtypes == {torch.float64 if precision == "64-true" else torch.bfloat16}
        return weights(model)

    assert_all_equal(on_ranks(loop, precision=precision), alone(loop, 6, precision), max(tolerance, 1e-7))


def test_a_scaler_skips_a_step_that_overflows_on_one_rank():
    def work():
        from lightning.fabric import Fabric
        from lightning.fabric.plugins import MixedPrecision

        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
        fabric = Fabric(strategy="lockstep", accelerator="cpu", devices=2, plugins=plugin)
        fabric.launch()
        net = nn.Linear(3, 1)
        model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
        history = [weights(model)]
        for factor in (float("inf") if dist.get_rank() else 1, 1):
            optimizer.zero_grad()
            fabric.backward(model(torch.ones(2, 3)).mean() * factor)
            optimizer.step()
            history.append(weights(model))
        return history, plugin.scaler.get_scale()

    (first, scale), (second, other_scale) = run_ranks(work, 2)
    assert scale == other_scale == 2
    assert torch.equal(first[0], first[1]) and not torch.equal(first[1], first[2])
    assert torch.equal(first[2], second[2])
