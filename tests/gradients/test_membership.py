"""Parameters that are replaced or resized between batches, and those that a rank keeps for itself."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from tests.fabric.loops import Net, alone, launched, on_ranks, set_up, step
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, plain, rank, trainer, weights

STRATEGIES = [{}, {"transport": "distributed"}, {"transport": "distributed", "shard_optimizer": True}]


def new_rows(count):
    """Each rank draws other values, and rank 0's are one process's."""
    return torch.rand(count, 4, generator=torch.Generator().manual_seed(count + rank()), dtype=torch.float64)


def replace(model, optimizer):
    model.table = nn.Parameter(new_rows(len(model.table) + 1))
    model.trainer.strategy.setup_optimizers(model.trainer)


def replace_in_the_optimizer(model, optimizer):
    old, model.table = model.table, nn.Parameter(new_rows(len(model.table)))
    optimizer.param_groups[0]["params"] = list(model.parameters())
    del optimizer.state[old]


def grow_with_its_state(model, optimizer):
    model.table.data, model.table.grad = torch.cat([model.table.data, new_rows(2)]), None
    state = optimizer.state[model.table]
    for key in ("exp_avg", "exp_avg_sq"):
        state[key] = nn.functional.pad(state[key], (0, 0, 0, 2))


def shrink_in_place(model, optimizer):
    model.table.data, model.table.grad = model.table.data[:-1], None
    del optimizer.state[model.table]


class Table(Net):
    """It makes its `change` after every third batch, which is also in the middle of an epoch."""

    def __init__(self, change=None):
        super().__init__()
        self.change, self.tables, self.batches = change, [], 0

    def build(self):
        self.table = nn.Parameter(torch.rand(5, 4))

    def hidden(self, ids):
        return super().hidden(ids) * self.table[ids % len(self.table)]

    def on_train_batch_end(self, *_):
        self.batches += 1
        if self.batches % 3 == 0:
            self.tables.append(weakref.ref(self.table))
            self.change(self, self.trainer.optimizers[0])

    def on_train_end(self):
        gc.collect()
        self.stale = sum(table() is not None and table() is not self.table for table in self.tables)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_a_parameter_may_be_replaced_or_resized_and_the_old_one_is_freed(strategy):
    changes = [replace, replace_in_the_optimizer, grow_with_its_state, shrink_in_place]

    def fit(change, strategy, batch_size):
        with notices() as told:
            result = fitted(model := Table(change), loader(20, batch_size), strategy, max_epochs=2)
        return result, model.stale, told

    found = run_ranks(lambda: [fit(change, strategy, 2) for change in changes], 3)
    for change, *by_rank in zip(changes, *found, strict=True):
        assert_all_equal([result for result, _, _ in by_rank], fit(change, "auto", 6)[0], 1e-9)
        assert [rest for _, *rest in by_rank] == [[0, []]] * 3, change


def test_gradients_that_have_been_accumulated_survive_a_replacement():
    def fit(strategy, batch_size):
        return fitted(Table(replace), loader(27, batch_size), strategy, accumulate_grad_batches=2)

    assert_all_equal(run_ranks(lambda: fit({}, 2)), fit("auto", 4), 1e-9)


def test_a_hook_that_keeps_state_for_each_bucket_survives_a_resize():
    def work():
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        strategy = {"ddp_comm_hook": powerSGD_hook.powerSGD_hook, "ddp_comm_state": state}
        return fitted(Table(grow_with_its_state), loader(28), strategy)

    first, second = run_ranks(work)
    assert torch.equal(first, second)
    assert len(first) == len(weights(Table())) + 2 * 2 * 4


def test_a_replaced_teacher_is_freed_though_no_optimizer_held_it():
    class Teaches(Toy):
        def build(self):
            self.teacher = copy.deepcopy(self.body).requires_grad_(False)
            self.first = [self.teacher.weight]

        def on_train_epoch_end(self):
            self.teacher = copy.deepcopy(self.body).requires_grad_(False)

        def on_train_start(self):
            self.first = weakref.ref(self.first.pop())

        def on_train_end(self):
            gc.collect()
            self.is_freed = self.first() is None

        def configure_optimizers(self):
            return torch.optim.SGD([*self.body.parameters(), *self.head.parameters()], lr=0.1)

    def work():
        fitted(model := Teaches(), loader(), max_epochs=2)
        return model.is_freed

    assert run_ranks(work) == [True, True]


def grows_under_fabric(fabric, batch_size):
    model, optimizer = set_up(fabric, net := Table())
    batches = fabric.setup_dataloaders(loader(13, batch_size))
    for epoch in range(3):
        for ids in batches:
            step(fabric, model, optimizer, ids)
        if epoch == 0:
            net.table = nn.Parameter(new_rows(6))
            optimizer = fabric.setup_optimizers(net.configure_optimizers())
        else:
            net.table.data, net.table.grad = net.table.data.repeat(2, 1), None
            del optimizer.state[net.table]
    return weights(net)


def test_a_parameter_may_be_replaced_or_resized_under_fabric():
    assert_all_equal(on_ranks(grows_under_fabric), alone(grows_under_fabric, 6), 1e-9)


def test_fabric_tells_of_a_forward_on_new_weights_that_differed():
    def work():
        model, optimizer = set_up(fabric := launched(), net := Table())
        step(fabric, model, optimizer, torch.arange(2))
        net.table.data, net.table.grad = new_rows(7), None
        del optimizer.state[net.table]
        with notices() as told:
            step(fabric, model, optimizer, torch.arange(2))
        return weights(net), told

    (first, told), (second, _) = run_ranks(work)
    assert torch.equal(first, second)
    assert ["'table' is new, and differed by rank" in text for text in told] == [True]


class Outside(Toy):
    """Its optimizer holds a scale that is equal on all ranks, and rank r's `r` offsets, which have a loss apart."""

    def __init__(self, owner):
        super().__init__()
        self.scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        self.offsets = [torch.full((owner + 1,), 3.0 + owner, requires_grad=True) for _ in range(owner)]

    def loss(self, ids):
        return (self.errors(ids) * self.scale).mean() + sum(offset.square().sum() for offset in self.offsets)

    def configure_optimizers(self):
        return torch.optim.Adam([*self.parameters(), self.scale, *self.offsets], lr=0.05)

    def state(self):
        return torch.cat([weights(self), self.scale.detach()[None]]), [each.tolist() for each in self.offsets]


def test_what_an_optimizer_holds_outside_the_module_is_left_alone_where_it_differs():
    def work():
        with notices() as told:
            fitted(model := Outside(rank()), loader(18), max_epochs=2)
        return *model.state(), [text for text in told if "optimizers[0]" in text]

    shared, offsets, told = zip(*run_ranks(work, 3), strict=True)
    for owner in range(3):
        plain(oracle := Outside(owner), [*loader(18, 6)] * 2)
        assert_all_equal(shared, oracle.state()[0])
        torch.testing.assert_close(offsets[owner], oracle.state()[1])
    assert [["Each rank keeps" in text for text in texts] for texts in told] == [[True], [], []]


class Averages(Toy):
    """Only rank 0 updates the average."""

    def __init__(self, is_frozen=True):
        super().__init__()
        self.average = copy.deepcopy(self.head).requires_grad_(not is_frozen)

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            self.average.weight.data.lerp_(self.head.weight.data, 0.5)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_average_that_rank_zero_keeps_gets_a_notice_and_stays_its_own(is_frozen):
    def work():
        with notices() as told:
            return fitted(Averages(is_frozen), loader(), {"unused_parameters": "ignore"}, max_epochs=2), told

    (first, told), (second, _) = run_ranks(work)
    torch.testing.assert_close(first, fitted(Averages(is_frozen), loader(11, 4), "auto", max_epochs=2))
    assert torch.equal(second, torch.cat([first[:-5], weights(Averages().average)]))
    assert ["'average.weight', which is not being trained" in text for text in told] == [True]


def test_a_frozen_weight_that_differs_is_drift_once_it_is_trained():
    class Thaws(Averages):
        def loss(self, ids):
            return super().loss(ids) + self.average(self.hidden(ids)).mean()

        def on_train_epoch_start(self):
            self.average.requires_grad_(self.current_epoch == 1)

    for outcome in try_ranks(lambda: fitted(Thaws(), loader(), max_epochs=2)):
        assert "ReplicaMismatchError" in outcome.error and "'average.weight'" in outcome.error


def test_a_rank_that_leaves_a_manual_step_early_keeps_what_is_its_own():
    class Leaves(Averages):
        automatic_optimization = False

        def training_step(self, ids, index):
            if (index, rank()) == (3, 0):
                self.before = self.own_state()
                return
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(ids) + self.own[0].square().sum())
            self.optimizers().step()

        def on_train_batch_end(self, outputs, ids, index):
            self.after = self.own_state()
            super().on_train_batch_end()

        def own_state(self):
            return self.average.weight.tolist(), self.optimizers().state[self.own[0]]["momentum_buffer"].tolist()

        def configure_optimizers(self):
            self.own = [torch.full((1,), 1.0 + rank(), requires_grad=True)]
            return torch.optim.SGD([*self.parameters(), *self.own], lr=0.1, momentum=0.5)

    def work():
        trainer().fit(model := Leaves(), loader(16))
        return getattr(model, "before", None), model.after

    before, after = run_ranks(work)[0]
    assert after == before


@pytest.mark.parametrize("swap", ["before a second fit", "in a hook"])
def test_gradients_are_averaged_after_the_parameters_tensors_were_swapped(swap):
    class Model(Toy):
        def on_train_epoch_end(self):
            self.load_state_dict({name: value.clone() for name, value in self.state_dict().items()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def train():
        torch.__future__.set_swap_module_params_on_conversion(True)
        model, arrivals = Model(), []
        for epochs in [2] if swap == "in a hook" else [1, 1]:
            found = fitted(model, loader(4), max_epochs=epochs).clone()
        model.cpu().head.bias.register_post_accumulate_grad_hook(arrivals.append)
        model.loss(torch.arange(2)).backward()
        assert len(arrivals) == 1
        return found

    assert_all_equal(run_ranks(train), plain(Model(), [range(4)] * 2))
