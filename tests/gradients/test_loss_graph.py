"""What is read off a loss's graph, in one process."""

import pytest
import torch
from torch.nn import functional as F

from lightning_lockstep.losses.loss_graph import LossReader
from tests.entropies import ALONE, COMPOUND, LOSSES, Classifier

IDS = torch.tensor([0, 1, 4, 5, 7])


def read(kind):
    loss = Classifier(kind).loss(IDS)
    return loss, LossReader(stays_on_device=False).read(loss)


@pytest.mark.parametrize("kind", LOSSES)
def test_only_a_cross_entropy_as_it_came_is_alone(kind):
    assert read(kind)[1].is_alone == (kind in ALONE)


@pytest.mark.parametrize("kind", ALONE)
def test_totals_and_factors_give_the_loss_back(kind):
    loss, terms = read(lambda m, ids: ALONE[kind](m, ids) * 3 - COMPOUND["scaled"](m, ids))
    assert list(terms.factors.values()) == [3, -1.5]
    assert sum(factor * t.total / t.divisor for t, factor in terms.factors.items()) == pytest.approx(loss.item(), 1e-12)


def test_a_long_chain_of_terms_and_one_that_doubles_back_are_walked_once():
    def chain(model, ids):
        loss = model.by_token(ids)
        for _ in range(1500):
            loss = (loss + loss) / 2
        return loss

    assert list(read(chain)[1].factors.values()) == [1]


def test_a_function_of_a_cross_entropy_is_not_entered():
    assert not read(lambda m, ids: m.by_token(ids).exp())[1].factors


SUMS = {
    "of a tensor": lambda m, ids: m.errors(ids).sum(),
    "by reduction": lambda m, ids: m.by_token(ids, reduction="sum", label_smoothing=0.1),
    "of a variational autoencoder": lambda m, ids: (
        F.mse_loss(m.errors(ids), ids.double(), reduction="sum") - 0.5 * (1 - m.hidden(ids).exp()).sum()
    ),
}
NO_SUMS = {
    "divided afterwards": lambda m, ids: m.by_token(ids, reduction="sum") / 1,
    "divided before": lambda m, ids: (m.errors(ids) / len(ids)).sum(),
    "weighted": lambda m, ids: (m.errors(ids) * ids.double().softmax(0)).sum(),
    "over features": lambda m, ids: m.hidden(ids).mean(0).square().sum(),
    "a penalty": lambda m, ids: m.squares(ids) + m.hidden(ids).square().sum(),
    "of terms": lambda m, ids: torch.stack([m.squares(ids)] * len(ids)).sum(),
    "a ratio": lambda m, ids: 1 - m.errors(ids).sum() / m.hidden(ids).abs().sum(),
}


@pytest.mark.parametrize("kind", SUMS | NO_SUMS)
def test_what_is_plainly_a_sum(kind):
    assert read((SUMS | NO_SUMS)[kind])[1].is_sum_over(len(IDS)) == (kind in SUMS)
