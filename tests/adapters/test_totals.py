"""The ranks know their totals before backward, so no gradient is rescaled that is not this batch's."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, plain, trainer, weights


class Tagger(Toy):
    """Sample i has `labels(i)` labels of six."""

    def build(self):
        self.head = nn.Linear(4, 6 * 3)

    def labels(self, ids):
        return torch.full_like(ids, 5)

    def loss(self, ids):
        places = torch.arange(6)
        targets = ((ids[:, None] + places) % 3).where(places < self.labels(ids)[:, None], -100)
        return F.cross_entropy(self.head(self.hidden(ids)).view(-1, 3), targets.view(-1))


class HeadOnly(Tagger):
    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.1)


def with_body_gradient(model):
    return torch.cat([weights(model), model.body.weight.grad.flatten()])


def test_the_gradient_of_a_parameter_outside_the_optimizer_adds_up_as_in_one_process():
    def train():
        fitted(model := HeadOnly(), loader(63))
        return with_body_gradient(model)

    plain(oracle := HeadOnly(), loader(63, 4))
    assert_all_equal(run_ranks(train), with_body_gradient(oracle))


def test_that_also_holds_for_a_window_that_is_one_mean_by_weight():
    class Model(HeadOnly):
        def labels(self, ids):
            return (6 - ids % 8).clamp(min=1)

        def training_step(self, ids, index):
            return {"loss": self.loss(ids), "weight": self.labels(ids).sum()}

    def train():
        fitted(model := Model(), loader(64), accumulate_grad_batches=2)
        return with_body_gradient(model)

    plain(oracle := Model(), loader(64, 8))
    assert_all_equal(run_ranks(train), with_body_gradient(oracle))


class Inject(torch.autograd.Function):
    """Gives a side loss a gradient of 1, as mixtures of experts do."""

    @staticmethod
    def forward(context, hidden, side_loss):
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones((), dtype=gradient.dtype)


class Injecting(Tagger):
    def side_loss(self, hidden):
        return (hidden - 1).square().mean()

    def hidden(self, ids):
        hidden = super().hidden(ids)
        return Inject.apply(hidden, self.side_loss(hidden))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gradient_that_a_layer_injects_is_averaged(accumulate):
    by_rank = run_ranks(lambda: fitted(Injecting(), loader(24), accumulate_grad_batches=accumulate), 3)
    assert_all_equal(by_rank, plain(Injecting(), loader(24, 6), accumulate))


def test_an_injected_penalty_counts_once_beside_stand_ins():
    class Model(Injecting):
        def side_loss(self, hidden):
            return self.body.weight.square().sum()

    assert_all_equal(run_ranks(lambda: fitted(Model(), loader(7)), 3), plain(Model(), loader(7, 6)))


def test_an_injected_gradient_is_averaged_over_the_parts_of_a_split_batch():
    class Model(Injecting):
        def training_step(self, ids, index):
            if len(ids) > 2:
                raise torch.OutOfMemoryError
            return self.loss(ids)

    assert_all_equal(
        run_ranks(lambda: fitted(Model(), loader(24, 4), {"on_oom": "split"})), plain(Model(), loader(24, 8))
    )


def test_a_loss_scaler_skips_no_update_when_the_number_of_labels_jumps():
    class Model(Tagger):
        def labels(self, ids):
            return torch.where(ids // 4 % 2 == 0, (ids % 4 == 0).long(), 6)

        def build(self):
            super().build()
            self.head.register_forward_hook(lambda _, __, scores: scores.half().double())

    def train(strategy, size):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15)
        trainer(strategy, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]).fit(Model(), loader(32, size))
        return scaler.get_scale()

    assert run_ranks(lambda: train(None, 2)) == [train("auto", 4)] * 2 == [2.0**15] * 2
