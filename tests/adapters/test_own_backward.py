"""Gradients that do not come from the step's loss alone, which no later factor could put right."""

import pytest
import torch
from torch import nn

from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, transports_in_turn


class Weighted(Toy):
    def training_step(self, ids, index):
        return {"loss": self.loss(ids), "weight": len(ids)}


class PenaltyInBackward(Weighted):
    def backward(self, loss):
        loss.backward()
        self.head.weight.square().sum().backward()


class PenaltyBeforeBackward(Weighted):
    def on_before_backward(self, loss):
        self.head.weight.square().sum().backward()


class PenaltyInAHook(Weighted):
    def on_fit_start(self):
        self.head.weight.register_hook(lambda gradient: gradient + 0.1 * self.head.weight.detach())


@pytest.mark.parametrize(
    ("model", "transport"), transports_in_turn([PenaltyInBackward, PenaltyBeforeBackward, PenaltyInAHook])
)
def test_a_penalty_outside_the_loss_counts_once(model, transport):
    got = run_ranks(lambda: fitted(model(), loader(12, 3), {"transport": transport}))
    assert_all_equal(got, fitted(model(), loader(12, 6), "auto"))


def test_a_penalty_counts_once_beside_a_stand_in():
    class Model(PenaltyInBackward):
        training_step = Toy.training_step

    assert_all_equal(run_ranks(lambda: fitted(Model(), loader(5))), fitted(Model(), loader(5, 4), "auto"))


def test_an_ignored_parameter_does_not_depend_on_how_the_weight_is_given():
    def work():
        models = [Toy(), Weighted()]
        for model in models:
            model._ddp_params_and_buffers_to_ignore = ["head.bias"]
        return [fitted(model, loader(12, 3)) for model in models]

    for by_count, by_weight in run_ranks(work):
        torch.testing.assert_close(by_count, by_weight)


def test_the_user_s_backward_finds_every_gradient_in_place():
    class Model(Toy):
        def training_step(self, ids, index):
            return self.loss(ids)

        def build(self):
            self.wide = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 4))

        def hidden(self, ids):
            return self.wide(super().hidden(ids))

        def backward(self, loss):
            loss.backward()
            self.seen.append([name for name, parameter in self.named_parameters() if parameter.grad is None])

    def work():
        fitted(model := Model(), loader(12), {"transport": "distributed"})
        return model.seen

    assert run_ranks(work) == [[[], [], []]] * 2


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_end"])
def test_manual_backward_outside_a_batch(hook):
    class Model(Toy):
        def build(self):
            self.automatic_optimization = False

        def training_step(self, ids, index):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(ids))
            self.optimizers().step()

    setattr(Model, hook, lambda self: self.training_step(torch.arange(4), 0))
    got = run_ranks(lambda: fitted(Model(), loader(13), max_epochs=2))
    assert_all_equal(got, fitted(Model(), loader(13, 4), "auto", max_epochs=2))
