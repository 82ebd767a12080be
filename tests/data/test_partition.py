"""Sharding is arithmetic, so every rank is tested in one process."""

import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler

from lightning_lockstep.data import randomness
from lightning_lockstep.data.partition import Rule, ranks_in_proportion
from lightning_lockstep.data.rows import count_rows, padded, regroup_rows, take_rows


@pytest.mark.parametrize("kind", ["split", "whole"])
@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("count", [0, 1, 2, 11, 30])
def test_step_by_step_and_rank_by_rank_is_the_sampler_s_order(kind, size, count):
    batches = BatchSampler(range(count), 3 * size if kind == "split" else 3, drop_last=False)
    rules = [Rule(kind, rank, size, most_per_rank=3) for rank in range(size)]
    groups = list(rules[0].groups(batches))
    dealt = [batch for group in groups for rule in rules for batch in rule.parts(group)[rule.rank]]
    assert [index for batch in dealt for index in batch] == list(range(count))
    assert all(1 <= len(batch) <= 3 for batch in dealt)
    assert len(groups) == rules[0].steps(len(batches))


def test_no_rank_gets_a_single_sample_where_that_can_be_avoided():
    assert Rule("split", 0, 3, 8).parts(range(5)) == [[[0, 1, 2]], [[3, 4]], []]
    assert Rule("split", 0, 3).parts(range(5)) == [[[0, 1]], [[2, 3]], [[4]]]


@pytest.mark.parametrize("sizes", [(2, 4), (1, 8), (5, 2, 3), (3, 3, 7, 1)])
def test_unequal_batch_sizes_are_kept_to_in_every_step(sizes):
    rule = Rule("split", 0, len(sizes), max(sizes), sizes)
    for count in range(1, sum(sizes) + 1):
        runs = rule.runs(count)
        assert [position for run in runs for position in run] == list(range(count))
        assert all(len(run) <= size for run, size in zip(runs, sizes, strict=True))
    assert tuple(map(len, runs)) == sizes


def test_unequal_batch_sizes_avoid_single_samples_too():
    assert list(map(len, Rule("split", 0, 3, 4, (2, 5, 3)).runs(5))) == [0, 5, 0]


def test_ranks_in_proportion():
    assert [ranks_in_proportion(counts, 4) for counts in ([8, 4], [8, 6], [8, 3], [3])] == [4, 2, 1, 3]


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list


Pair = namedtuple("Pair", ["x", "y"])


def test_rows_of_nested_batches():
    x = torch.arange(6).view(2, 3)
    batch = {"pair": Pair(x, np.array([7, 8])), "list": [x, x[:, 0]], "record": Record(x, ["a", "b"]), "scale": 2}
    assert count_rows(batch) == 2
    longer = padded(batch, 2, 3)
    assert longer["pair"].y.tolist() == [7, 8, 7]
    assert [part.shape for part in longer["list"]] == [(3, 3), (3,)]
    assert (longer["record"].names, longer["scale"]) == (["a", "b", "a"], 2)
    del batch["scale"]
    (again,) = regroup_rows([take_rows(batch, 2, [row]) for row in (1, 0)], [1, 1], [np.array([1, 0])])
    assert torch.equal(again["record"].x, x)
    assert again["record"].names == ["a", "b"]


def test_a_time_major_batch_is_padded_along_its_samples():
    assert padded(torch.zeros(7, 2), 2, 3).shape == (7, 3)


def test_a_random_state_survives_a_weights_only_load(tmp_path):
    cpu = torch.device("cpu")
    generators = [torch.Generator(), random.Random(), np.random.default_rng(), np.random.RandomState()]

    def draw():
        own = [torch.rand((), generator=generators[0]).item(), *(each.random() for each in generators[1:])]
        return [torch.rand(()).item(), random.random(), np.random.rand(), *own]

    torch.save(randomness.capture(cpu, generators), tmp_path / "state")
    first = draw()
    randomness.restore(torch.load(tmp_path / "state", weights_only=True), cpu, generators)
    assert draw() == first
