"""Dividing a batch by work, against a search of all divisions."""

import itertools
import random

import numpy as np
import pytest

from lightning_lockstep.data.division import Division, divide, largest_cost
from lightning_lockstep.data.partition import split


def divided(lengths, ranks, cost="padded", least=1):
    """The owners, and those of the plain division."""
    counts = [len(run) for run in split(len(lengths), ranks, ranks)]
    plain = Division.plain(counts).owners
    owners = divide(np.array([lengths], float), counts, cost, least)
    return plain if owners is None else owners, plain


def padded(lengths, owners):
    return max(sum(owners == rank) * max(np.array(lengths)[owners == rank]) for rank in set(owners))


def random_lengths(seed, most):
    chance = random.Random(seed)
    scale = chance.choice([1, 40, 900])
    return [round(scale * chance.lognormvariate(0, 1)) for _ in range(chance.randint(1, most))]


@pytest.mark.parametrize(("ranks", "least"), [(2, 1), (2, 2), (3, 1), (3, 2)])
def test_padded_batches_are_as_cheap_as_any_that_need_no_more_memory(ranks, least):
    for seed in range(40):
        lengths = random_lengths(seed, 7 if ranks == 2 else 6)
        lengths = [length + 1 for length in lengths + [5] * (ranks * least - len(lengths))]
        owners, plain = divided(lengths, ranks, least=least)
        allowed = (
            each
            for each in map(np.array, itertools.product(range(ranks), repeat=len(lengths)))
            if np.bincount(each, minlength=ranks).min() >= least and padded(lengths, each) <= padded(lengths, plain)
        )
        table = np.array([lengths], float)
        best = min(largest_cost(table, each, "padded") for each in allowed)
        assert largest_cost(table, owners, "padded") == pytest.approx(best), lengths
        assert np.bincount(owners, minlength=ranks).min() >= least


@pytest.mark.parametrize("cost", ["padded", "sum"])
@pytest.mark.parametrize("least", [1, 2])
def test_no_rank_gets_more_work_than_before_or_too_few_samples(cost, least):
    for seed in range(300):
        lengths, ranks = random_lengths(seed, 60), seed % 9 + 1
        owners, plain = divided(lengths, ranks, cost, least)
        table = np.array([lengths], float)
        assert largest_cost(table, owners, cost) <= largest_cost(table, plain, cost) * (1 + 1e-9)
        assert cost == "sum" or padded(lengths, owners) <= padded(lengths, plain)
        assert np.bincount(owners, minlength=ranks).min() >= min(least, len(lengths) // ranks)


def test_sums_go_longest_first_to_the_rank_with_least():
    assert divided([9, 8, 1, 2, 3, 7], 2, "sum")[0].tolist() == [0, 1, 0, 0, 0, 1]


def test_the_plain_division_stays_where_it_is_as_good():
    assert divide(np.array([[4.0] * 6]), [3, 3], "padded") is None
    assert divide(np.zeros((1, 6)), [3, 3], "sum") is None
    assert divide(np.array([[2.0, 2, 2, 3, 3]]), [3, 2], "sum") is None  # The greedy one would cost 7.


def test_an_idle_rank_gets_a_sample_unless_batch_norm_would_refuse_it():
    assert divide(np.array([[3.0, 9, 3]]), [3, 0], "padded").tolist() == [1, 0, 1]
    assert divide(np.array([[3.0, 9, 3]]), [3, 0], "padded", least=2) is None
