"""Steps that give nothing, weigh themselves, communicate, or optimize by hand."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.gradients.test_reducer import NeverUsed
from tests.ranks import run_ranks, try_ranks
from tests.toys import (
    ONE_PARAMETER_A_BUCKET,
    TRANSPORTS,
    Stream,
    Toy,
    assert_all_equal,
    fitted,
    loader,
    notices,
    plain,
    trainer,
    transports_in_turn,
    weights,
)


class Skips(Toy):
    skipped = frozenset({2, 8, 10, 12, 14})

    def training_step(self, ids, index):
        return None if int(ids[0]) in self.skipped else self.loss(ids)


def test_a_rank_that_returns_none_has_weight_zero_and_no_update_is_made_of_nothing():
    def train():
        model, run = Skips(), trainer({"transport": "distributed"})
        run.fit(model, loader(20))
        return weights(model), run.global_step

    results = run_ranks(train)
    assert_all_equal([result[0] for result in results], plain(Toy(), [[0, 1], range(4, 8), range(16, 20)]))
    assert [result[1] for result in results] == [5, 5]


def test_a_window_whose_last_batch_is_skipped_everywhere_is_still_averaged():
    oracle = Toy()
    ((oracle.loss(torch.arange(2)) + oracle.loss(torch.arange(4, 8))) / 3).backward()
    oracle.configure_optimizers().step()
    assert_all_equal(run_ranks(lambda: fitted(Skips(), loader(12), accumulate_grad_batches=3)), weights(oracle))


class Tokens(Toy):
    """Sample i has i % 4 tokens, so some batches have none, and their mean is NaN."""

    def loss(self, ids):
        return (self.errors(ids) * (ids % 4)).sum() / (ids % 4).sum()

    def training_step(self, ids, index):
        return {"loss": self.loss(ids), "weight": (ids % 4).sum()}


@pytest.mark.parametrize(("accumulate", "transport"), transports_in_turn([1, 3]))
def test_weight_gives_the_mean_over_the_whole_window(transport, accumulate):
    results = run_ranks(
        lambda: fitted(Tokens(), loader(15, 1), {"transport": transport}, accumulate_grad_batches=accumulate)
    )
    assert_all_equal(results, plain(Tokens(), loader(15, 2 * accumulate)))


def test_a_single_rank_gets_the_mean_over_the_window_too():
    results = run_ranks(lambda: fitted(Tokens(), loader(15, 2), accumulate_grad_batches=3), 1)
    assert_all_equal(results, plain(Tokens(), loader(15, 6)))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda r: -1, "but it is -1"),
        (lambda r: torch.ones(2), "a tensor of shape (2,)"),
        (lambda r: r or None, "only some"),
    ],
)
def test_a_bad_weight_is_refused(weight, message):
    class Model(Toy):
        def training_step(self, ids, index):
            given = weight(self.global_rank)
            return {"loss": self.loss(ids)} | ({} if given is None else {"weight": given})

    assert all(message in outcome.error for outcome in try_ranks(lambda: fitted(Model(), loader())))


def test_the_hooks_of_a_stand_in_see_the_borrowed_batch_and_the_global_loss():
    class Model(Toy):
        def training_step(self, ids, index):
            return {"loss": self.loss(ids), "ids": ids}

        def on_train_batch_end(self, outputs, batch, index):
            self.seen.append((batch.tolist(), outputs["ids"].tolist(), float(outputs["loss"])))

    def train():
        model = Model()
        fitted(model, loader(1))
        return model.seen

    loss = float(Toy().loss(torch.arange(1)).detach())
    assert run_ranks(train) == [[([0], [0], loss)]] * 2


class Normalised(NeverUsed):
    def build(self):
        super().build()
        self.norm, self.plain_norm = nn.BatchNorm1d(4), nn.BatchNorm2d(1, affine=False, momentum=None)

    def hidden(self, ids):
        return self.plain_norm(self.norm(super().hidden(ids)).tanh().view(-1, 1, 2, 2)).flatten(1)


@pytest.mark.parametrize(("count", "transport"), transports_in_turn([2, 11, 14]))
def test_sync_batch_norm_with_uneven_batches_and_idle_ranks(transport, count):
    def train(strategy, size, **options):
        model = Normalised()
        result = fitted(model, loader(count, size), strategy, max_epochs=2, accumulate_grad_batches=2, **options)
        assert type(model.norm) is nn.BatchNorm1d and "forward" not in vars(model.norm)
        return torch.cat([result, *(buffer.double().flatten() for buffer in model.buffers())])

    strategy = {"transport": transport, **ONE_PARAMETER_A_BUCKET}
    assert_all_equal(run_ranks(lambda: train(strategy, 2, sync_batchnorm=True), 3), train("auto", 6), 1e-8)


def test_a_rank_that_returns_none_after_sync_batch_norm_joins_its_backward():
    class Model(Normalised):
        def training_step(self, ids, index):
            errors = self.errors(ids)[ids < 2]
            return errors.mean() if len(errors) else None

    assert_all_equal(
        run_ranks(lambda: fitted(Model(), loader(4), sync_batchnorm=True)), fitted(Model(), loader(4, 4), "auto")
    )


class Centred(Toy):
    """Gathers sums, whose shapes do not depend on the batch size."""

    def loss(self, ids):
        hidden, count = self.hidden(ids), torch.tensor(len(ids))
        total = hidden.sum(0)
        if self._trainer is not None:
            total, count = self.all_gather(total, sync_grads=True).sum(0), self.all_gather(count).sum()
        return (self.head(hidden - total / count).squeeze(1) - ids / 4).square().mean()


@pytest.mark.parametrize(("count", "transport"), transports_in_turn([3, 11]))
def test_all_gather_that_needs_no_padding_is_exact(transport, count):
    def train():
        with notices() as texts:
            return fitted(Centred(), loader(count), {"transport": transport, **ONE_PARAMETER_A_BUCKET}), texts

    results = run_ranks(train)
    assert_all_equal([result[0] for result in results], plain(Centred(), loader(count, 4)))
    assert results[0][1] == []


class Contrastive(Toy):
    def build(self):
        self.count = torchmetrics.SumMetric()

    def gather(self, hidden):
        return self.all_gather(hidden, sync_grads=True).flatten(0, 1)

    def training_step(self, ids, index):
        self.count.update(1)
        hidden = self.hidden(ids)
        everyone = self.gather(hidden) if self.trainer.world_size > 1 else hidden
        labels = torch.arange(len(ids)) + self.global_rank * len(ids)
        return nn.functional.cross_entropy(hidden @ everyone.T, labels)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.requires_grad_(False) and self.body.parameters(), lr=0.1)


class RawContrastive(Contrastive):
    def gather(self, hidden):
        parts = [torch.empty_like(hidden) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, hidden.detach())
        return torch.cat(parts)


class ManualContrastive(Contrastive):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, ids, index):
        for loss in (lambda: self.hidden(ids).mean(), lambda: Contrastive.training_step(self, ids, index)):
            self.optimizers().zero_grad()
            self.manual_backward(loss())
            self.optimizers().step()


def test_a_contrastive_loss_on_even_batches_is_exact():
    assert_all_equal(
        run_ranks(lambda: fitted(Contrastive(), loader(12)), 3), fitted(Contrastive(), loader(12, 6), "auto")
    )


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("model", "counts"), [(Contrastive, [1, 5, 7, 11]), (RawContrastive, [1, 7, 11]), (ManualContrastive, [7, 11])]
)
def test_a_contrastive_loss_survives_ragged_batches_by_padding_and_says_so_once(transport, model, counts):
    def train():
        results = []
        for count in counts:
            built = model()
            with notices() as texts:
                trainer({"transport": transport}, max_epochs=2).fit(built, loader(count), loader(count))
            results.append((weights(built), texts, built.count.update_count))
        return results

    for count, first, *others in zip(counts, *run_ranks(train, 3), strict=True):
        assert all(torch.equal(first[0], other[0]) for other in others)
        assert ["padded" in text for text in first[1]] == [True]
        # Two epochs of training and validation make four passes over the data, in global batches of six.
        assert first[2] == 4 * len(loader(count, 6)), "a step ran twice"


def test_gathering_an_epoch_s_outputs_survives_unequal_lengths():
    class Model(Toy):
        def validation_step(self, ids, index):
            self.seen.append(ids)

        def on_validation_epoch_end(self):
            tensor, listed = self.all_gather(torch.cat(self.seen)), self.all_gather([ids.sum() for ids in self.seen])
            self.seen = tensor.tolist(), len(listed), self.trainer.strategy.gather_objects(len(self.seen))

    def validate():
        model = Model()
        with notices() as texts:
            trainer().validate(model, loader(5), verbose=False)
        return model.seen, texts

    first, second = run_ranks(validate)
    assert first[0] == second[0] == ([[0, 1, 4], [2, 3, 2]], 2, [2, 1])
    assert ["padded" in text for text in first[1]] == [True]


class Gan(Toy):
    toggles = True

    def build(self):
        self.automatic_optimization = False

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), lr=0.01) for part in (self.body, self.head)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.9)]

    def training_step(self, ids, index):
        losses = (
            lambda: -self.head(self.hidden(ids)).mean(),
            lambda: self.head(self.hidden(ids).detach()).square().mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            if self.toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()
            if self.toggles:
                self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()


class UntoggledGan(Gan):
    toggles = False


class Accumulates(Toy):
    def build(self):
        self.automatic_optimization = False

    def training_step(self, ids, index):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=index % 2 == 1):
            self.manual_backward(self.loss(ids))
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


class AssignsGradients(Accumulates):
    def training_step(self, ids, index):
        for parameter, gradient in zip(
            self.parameters(), torch.autograd.grad(self.loss(ids), self.parameters()), strict=True
        ):
            parameter.grad = gradient
        self.optimizers().step()


class PlainBackward(Accumulates):
    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.loss(ids).backward()
        self.optimizers().step()


class ManualQuasi(Accumulates):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def training_step(self, ids, index):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(ids))
            return loss

        self.optimizers().step(closure)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_manual_optimization(transport):
    models = (Gan, UntoggledGan, Accumulates, AssignsGradients, PlainBackward, ManualQuasi)

    def train():
        with notices() as texts:
            results = [
                fitted(m(), loader(20), {"transport": transport, **ONE_PARAMETER_A_BUCKET}, max_epochs=2)
                for m in models
            ]
        assert texts == []
        return results

    results = run_ranks(train, 3)
    for index, model in enumerate(models):
        assert_all_equal([r[index] for r in results], fitted(model(), loader(20, 6), "auto", max_epochs=2), 1e-8)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_that_leaves_a_manual_step_early_catches_up(transport):
    class Model(Gan):
        def training_step(self, ids, index):
            return None if int(ids[0]) in (4, 10) else super().training_step(ids, index)

    def train():
        model, run = Model(), trainer({"transport": transport})
        run.fit(model, loader(16))
        return weights(model), run.global_step

    results = run_ranks(train)
    batches = [torch.tensor(batch) for batch in ([0, 1, 2, 3], [6, 7], [8, 9], [12, 13, 14, 15])]
    assert_all_equal([result[0] for result in results], fitted(Gan(), DataLoader(batches, batch_size=None), "auto"))
    assert [result[1] for result in results] == [8, 8]


class ChangesItsWays(Gan):
    """Goes alike for long enough that the ranks stop meeting, and then does something else."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def training_step(self, ids, index):
        first, second = self.optimizers()
        change = self.change if index == 4 else None
        leaves = ids[0] % 4 == 2  # rank 1, and never one process
        if change == "all leave" or (change == "one leaves" and leaves):
            return
        self.zero_grad()
        with first.toggle_model(sync_grad=change != "all accumulate"):
            self.manual_backward(self.loss(ids))
        first.step()
        if change == "one leaves midway" and leaves:
            return
        for _ in range(2 if change == "all go on" else 1):
            self.manual_backward(self.loss(ids[:2] if change == "one leaves midway" else ids))
        if not (change == "one leaves last" and leaves):
            second.step()


@pytest.mark.parametrize(
    "change", ["all leave", "all accumulate", "all go on", "one leaves", "one leaves midway", "one leaves last"]
)
def test_a_manual_step_may_break_its_routine(change):
    batches = list(torch.arange(28).split(4))
    batches[4] = batches[4][:2] if change == "one leaves" else batches[4]
    results = run_ranks(lambda: fitted(ChangesItsWays(change), loader(28), {"transport": "distributed"}))
    assert_all_equal(results, fitted(ChangesItsWays(change), DataLoader(batches, batch_size=None), "auto"))


def test_buffers_come_from_a_rank_that_had_samples():
    def train():
        model = Normalised()
        fitted(model, DataLoader(Stream([2, 6]), batch_size=2))
        return int(model.norm.num_batches_tracked)

    assert run_ranks(train) == [3, 3]
