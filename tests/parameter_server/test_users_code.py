"""What a step or a hook may do to a remote module: it has one process's effect, or Lockstep says that it cannot."""

import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.parameter_server.models import WORDS, Rnn, alone, loader, served
from tests.ranks import try_ranks

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Case(Rnn):
    remote, trainers, samples, accumulate = ("embedding", "decoder"), 1, 12, 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def on_rank_0(kind):
    """The outcome of a fit whose value is the weights. The last rank is the server."""

    def job():
        model = kind()
        trainer = served(kind.remote, devices=kind.trainers, accumulate_grad_batches=kind.accumulate)
        trainer.fit(model, loader(2, kind.samples))
        return model.state_dict()

    return try_ranks(job, kind.trainers + 1, timeout_s=60)[0]


class TwoTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Embedding(WORDS, 6, sparse=True) for _ in range(2))

    def forward(self, tokens):
        return self.first(tokens) + self.second(tokens)


class SparseGradientsThatShareValues(Case):
    trainers, samples = 2, 9

    def build(self):
        self.embedding = TwoTables()


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(6, WORDS)
        self.factor = 1.0
        self.register_buffer("offset", torch.tensor(1.0))

    def forward(self, states):
        return super().forward(states) * self.factor + self.offset


class AttributesOfAnyType(Case):
    def build(self):
        self.decoder = Scaled()

    def on_train_epoch_start(self):
        self.decoder.factor = (np.float64(2), torch.linspace(1, 2, WORDS))[self.current_epoch]


class AnAttributeToggledInTheStep(Case):
    trainers = 2

    def build(self):
        self.decoder = Scaled()

    def training_step(self, batch, index):
        self.decoder.factor = 3.0
        loss = self.loss(batch)
        time.sleep(0.05 * self.global_rank)  # the other trainer sets it back meanwhile
        loss = loss + self.loss(batch)
        self.decoder.factor = 1.0
        return loss + self.loss(batch)


class AMovingAverage(Case):
    remote, trainers = ("decoder", "target"), 2

    def build(self):
        self.target = nn.Linear(6, WORDS).requires_grad_(False)

    def on_train_batch_end(self, *_):
        time.sleep(0.03 * self.global_rank)
        self.target.weight.data = self.target.weight.data * 0.9 + self.decoder.weight.data * 0.1
        self.target.bias.data.copy_(self.decoder.bias.data)


class AChildsStateDict(Case):
    remote = ("networks",)

    def build(self):
        self.networks = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])

    def on_train_epoch_end(self):
        self.networks[1].load_state_dict(self.networks[0].state_dict())


class FrozenForASecondCall(Case):
    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.decoder.requires_grad_(False)
        loss = loss + self.loss(batch)
        self.decoder.requires_grad_(True)
        return loss


class HooksOnLocalWeights(Case):
    def on_train_start(self):
        def erase(parameter):
            parameter.grad.zero_()

        self.lstm.weight_hh_l0.register_post_accumulate_grad_hook(erase)
        self.lstm.weight_ih_l0.register_hook(lambda gradient: gradient / 2)


class TheModulesZeroGrad(Case):
    def on_after_backward(self):
        if self.global_step == 1:
            self.zero_grad()


class ZeroGradAfterClipping(Case):
    trainers, samples = 2, 9

    def configure_gradient_clipping(self, optimizer, *_, **__):
        self.clip_gradients(optimizer, 0.1, "norm")
        if self.global_step in (1, 2):
            optimizer.zero_grad()


class ADiscardedGraph(Case):
    """Its hook would get None, if backward went that way."""

    trainers = 2

    def training_step(self, batch, index):
        if index == 1 and self.trainer.world_size == 1:
            batch = [part[:2] for part in batch]
        states = self.lstm(self.embedding(batch[0]))[0]
        states.register_hook(lambda gradient: gradient.clamp(-9, 9))
        loss = functional.cross_entropy(self.decoder(states).flatten(0, 1), batch[1].flatten())
        return None if (index, self.global_rank) == (1, 1) else loss


class AWeightReplacedAtTheEnd(Case):
    def on_train_end(self):
        self.embedding.weight = nn.Parameter(torch.ones(WORDS, 6))


@pytest.mark.parametrize(
    "kind",
    [
        SparseGradientsThatShareValues,
        AttributesOfAnyType,
        AnAttributeToggledInTheStep,
        AMovingAverage,
        AChildsStateDict,
        FrozenForASecondCall,
        HooksOnLocalWeights,
        TheModulesZeroGrad,
        ZeroGradAfterClipping,
        ADiscardedGraph,
        AWeightReplacedAtTheEnd,
    ],
)
def test_it_has_the_effect_that_it_has_in_one_process(kind):
    outcome, expected = on_rank_0(kind), kind()
    assert outcome.error is None
    alone().fit(expected, loader(2 * kind.trainers, kind.samples))
    assert_close(outcome.value, expected.state_dict())


class Dropping(nn.Linear):
    recomputes = False

    def inner(self, states):
        for _ in range(3):
            time.sleep(0.001)
            states = functional.dropout(states, 0.2)
        return super().forward(states)

    def forward(self, states):
        return checkpoint(self.inner, states, use_reentrant=False) if self.recomputes else self.inner(states)


class Dropout(Case):
    trainers, recomputes = 2, False

    def build(self):
        self.decoder = Dropping(6, WORDS)
        self.decoder.recomputes = self.recomputes

    def on_train_start(self):
        torch.manual_seed(5 + self.global_rank)


class RecomputedDropout(Dropout):
    recomputes = True


def test_dropout_that_is_recomputed_for_two_trainers_repeats_its_masks():
    recomputed, kept = on_rank_0(RecomputedDropout), on_rank_0(Dropout)
    assert (recomputed.error, kept.error) == (None, None)
    assert_close(recomputed.value, kept.value)


class ANewBuffer(AttributesOfAnyType):
    def on_train_epoch_start(self):
        self.decoder.offset = torch.tensor(2.0)


class AnAttributeThatNeedsAGradient(AttributesOfAnyType):
    def on_train_epoch_start(self):
        self.decoder.factor = self.lstm.bias_hh_l0.sum()


class AHookOnARemoteWeight(Case):
    def on_train_start(self):
        self.embedding.weight.register_hook(lambda gradient: gradient * 0)


class ClippingEachBatch(Case):
    accumulate = 3

    def on_after_backward(self):
        self.clip_gradients(self.trainer.optimizers[0], 100.0, "norm")


class AHookThatRaises(Case):
    def on_train_start(self):
        self.lstm.weight_ih_l0.register_hook(lambda gradient: 1 / 0)


class AnInputChangedInPlace(Case):
    def build(self):
        self.decoder = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, WORDS))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (ANewBuffer, "'decoder.offset' was replaced"),
        (AnAttributeThatNeedsAGradient, "needs a gradient was set among 'decoder.factor'"),
        (AHookOnARemoteWeight, "A gradient hook on 'embedding.weight'"),
        (ClippingEachBatch, "clipped between the batches of one update"),
        (AHookThatRaises, "Python code in backward"),
    ],
)
def test_what_would_differ_is_an_error(kind, message):
    assert message in on_rank_0(kind).error


def test_an_input_changed_in_place_is_reported():
    outcome = on_rank_0(AnInputChangedInPlace)
    assert outcome.error is None
    assert "'decoder' changes its input in place" in outcome.output


def test_an_evaluation_does_not_keep_each_copy_of_a_weight():
    class Reading(Rnn):
        def forward(self, tokens):
            return functional.linear(self.lstm(self.embedding(tokens))[0], self.embedding.weight)

        def on_test_epoch_end(self):
            self.copies = len(self.trainer.strategy._remote.client._copies)

    def job():
        model = Reading()
        served(["embedding"]).test(model, loader(1), verbose=False)
        return model.copies

    assert try_ranks(job, 2, timeout_s=60)[0].value == 1
