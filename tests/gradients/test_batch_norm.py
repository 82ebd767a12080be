"""BatchNorm's running statistics without sync, and its second derivatives with it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.adapters.test_budget import costs, samples
from tests.fabric.loops import Net, alone, on_ranks, set_up, step
from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Stream, Toy, assert_all_equal, features, fitted, loader, plain, rank, weights


def sequences(ids):
    """Three channels and two positions, so that even a single sample has a variance."""
    return torch.stack([features(ids), 3 + features(ids * 7)], dim=2)


def statistics(module):
    return torch.cat([buffer.double().flatten() for buffer in module.buffers()])


class Once(Net):
    """The layers' inputs do not depend on the weights, which local normalising makes differ from one process's."""

    def build(self):
        self.norm, self.cumulative = nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=None)
        self.frozen = nn.BatchNorm1d(3).eval()

    def normalised(self, ids):
        return self.norm(sequences(ids)) + self.cumulative(sequences(ids + 1)) + self.frozen(sequences(ids))

    def hidden(self, ids):
        return self.body(self.normalised(ids).mean(2)).tanh()


class Twice(Once):
    def normalised(self, ids):
        return super().normalised(ids) + super().normalised(ids * 2)


class Nodes(Once):
    """As in a batch of graphs, the samples have unequal numbers of rows."""

    def normalised(self, ids):
        self.norm(sequences(ids.repeat_interleave(1 + ids % 3)))
        return sequences(ids)


class Routed(Once):
    """Only the ranks that have such a sample call the layer."""

    def normalised(self, ids):
        if len(chosen := ids[ids % 7 < 3]):
            self.cumulative(sequences(chosen))
        return sequences(ids)


class Recomputed(Once):
    def normalised(self, ids):
        return checkpoint(super().normalised, ids, use_reentrant=False).square()


class Edited(Once):
    """It resets a layer, leaves a call out of the statistics as SAM does, and keeps a copy in a hook."""

    def build(self):
        super().build()
        self.copy = nn.BatchNorm1d(3)

    def normalised(self, ids):
        if self.global_step == 3:
            self.cumulative.reset_running_stats()
        first = super().normalised(ids)
        self.norm.momentum = 0.0
        second = self.norm(sequences(ids * 3))
        self.norm.momentum = 0.3
        return first + second

    def on_train_batch_end(self, *_):
        self.copy.load_state_dict(self.norm.state_dict())


class Manual(Once):
    automatic_optimization = False

    def training_step(self, ids, index):
        for view in (ids, ids * 2):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(view))
            self.optimizers().step()
        self.norm(sequences(ids))


class Compiled(Once):
    def build(self):
        super().build()
        self.cumulative.momentum = 0.4  # Torch cannot compile a layer without one.
        self.graphs = []
        self.normalised = torch.compile(self.normalised, backend=self.backend, fullgraph=True)

    def backend(self, graph, inputs):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


class Split(Once):
    def training_step(self, ids, index):
        loss = self.loss(ids)
        if rank() == 1 and len(ids) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return loss


def lengths(data):
    return [1 + int(each) ** 2 % 11 for each in data]


# A model, the strategy's options and the Trainer's. With 13 samples two ranks stand in, and 17 end in a ragged batch.
CASES = [
    (Once, 13, {}, {}),
    (Once, 17, {}, {"accumulate_grad_batches": 2}),
    (Once, 17, {"balance_by": lengths}, {}),
    (Twice, 17, {}, {}),
    (Nodes, 17, {}, {}),
    (Routed, 17, {}, {}),
    (Recomputed, 13, {}, {}),
    (Edited, 17, {}, {}),
    (Manual, 13, {}, {}),
    (Split, 17, {"on_oom": "split"}, {}),
]


def after_fit(model, data, strategy, **options):
    fitted(model, data, strategy, max_epochs=2, **options)
    assert "_call_impl" not in vars(model.norm)
    return statistics(model)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_running_statistics_are_one_process_s(transport):
    def work():
        return [
            after_fit(kind(), loader(count), {"transport": transport, **strategy}, **options)
            for kind, count, strategy, options in CASES
        ]

    for (kind, count, _, options), *by_rank in zip(CASES, *run_ranks(work, 3), strict=True):
        print(kind, count, options)
        assert_all_equal(by_rank, after_fit(kind(), loader(count, 6), "auto", **options))


def test_a_compiled_model_is_pooled_too_and_stays_one_graph():
    def work():
        return after_fit(model := Compiled(), loader(12), {}), len(model.graphs)

    by_rank, graphs = zip(*run_ranks(work), strict=True)
    assert_all_equal(by_rank, after_fit(Compiled(), loader(12, 4), "auto"))
    assert graphs == (1, 1)


def test_a_layer_that_is_added_in_mid_epoch_is_pooled_or_synced():
    class Adds(Once):
        def on_train_batch_end(self, outputs, ids, index):
            if index == 1:
                self.norm = nn.BatchNorm1d(3).double()
                self.trainer.strategy.setup_optimizers(self.trainer)

    def work():
        synced = fitted(Adds(), loader(15), sync_batchnorm=True)
        return after_fit(Adds(), loader(15), {}), synced

    pooled, synced = zip(*run_ranks(work), strict=True)
    assert_all_equal(pooled, after_fit(Adds(), loader(15, 4), "auto"))
    assert_all_equal(synced, fitted(Adds(), loader(15, 4), "auto"), 1e-8)


def test_the_first_rank_may_be_the_one_that_stands_in():
    by_rank = run_ranks(lambda: after_fit(Once(), DataLoader(Stream([2, 5]), batch_size=2), {}))
    plain(oracle := Once(), [[0, 1, 2, 3], [4, 5], [6]] * 2)
    assert_all_equal(by_rank, statistics(oracle))


def test_without_broadcast_buffers_each_rank_keeps_its_own():
    by_rank = run_ranks(lambda: after_fit(Once(), loader(4), {"broadcast_buffers": False}))
    for own, batch in zip(by_rank, ([0, 1], [2, 3]), strict=True):
        plain(oracle := Once(), [batch] * 2)
        torch.testing.assert_close(own, statistics(oracle))


def test_pooling_costs_no_collective():
    assert run_ranks(lambda: [costs(kind, loader(samples())) for kind in (Twice, Recomputed)]) == [[{3}] * 2] * 2


def under_fabric(fabric, batch_size):
    """It ends by estimating the statistics anew, as weight averaging does."""
    model, optimizer = set_up(fabric, net := Twice())
    batches = fabric.setup_dataloaders(loader(17, batch_size))
    for _ in range(2):
        for ids in batches:
            step(fabric, model, optimizer, ids)
    trained = statistics(net)
    torch.optim.swa_utils.update_bn(batches, model)
    return torch.cat([trained, statistics(net)])


def test_running_statistics_are_one_process_s_under_fabric():
    assert_all_equal(on_ranks(under_fabric), alone(under_fabric, 6))


def test_a_watched_layer_can_be_copied_pickled_and_scripted():
    def loop(fabric, batch_size):
        set_up(fabric, net := Once())
        x, before = sequences(torch.arange(3)), statistics(net)
        copies = [copy.deepcopy(net.norm), pickle.loads(pickle.dumps(net.norm))]
        outputs = [layer(x) for layer in copies]
        assert torch.equal(statistics(net), before)
        return [*outputs, torch.jit.script(net.norm)(x)]

    for outputs in on_ranks(loop, 2):
        torch.testing.assert_close(outputs, [Once().norm(sequences(torch.arange(3)))] * 3)


class Penalised(Toy):
    """The loss holds the output's derivative by the input, as a gradient penalty or a force field does."""

    def build(self):
        self.first, self.second = nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False)

    def errors(self, ids):
        x = features(ids).requires_grad_()
        energy = self.head(self.second(self.first(self.body(x)).tanh())).squeeze(1).tanh()
        (force,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        return (energy - ids % 5 / 4).square() + (force - x.detach()).square().mean(1)


class PenalisedOnSomeRanks(Penalised):
    def training_step(self, ids, index):
        errors = self.errors(ids)[ids % 6 < 4]
        return errors.mean() if len(errors) else None


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_second_derivatives_pass_through_sync_batch_norm(transport):
    cases = [(Penalised, 11), (Penalised, 10), (PenalisedOnSomeRanks, 12)]

    def fit(kind, count, strategy, batch_size, **options):
        fitted(model := kind(), loader(count, batch_size), strategy, max_epochs=2, **options)
        return torch.cat([weights(model), statistics(model)])

    found = run_ranks(lambda: [fit(*case, {"transport": transport}, 2, sync_batchnorm=True) for case in cases], 3)
    for case, *by_rank in zip(cases, *found, strict=True):
        assert_all_equal(by_rank, fit(*case, "auto", 6), 1e-8)
