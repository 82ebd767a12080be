"""Scatter and gather: what is cut, what goes whole, and what comes back."""

import copy
import warnings
from collections import namedtuple
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

from lightning_lockstep import LockstepError, LockstepWarning
from lightning_lockstep.data_parallel.scatter import chunk_sizes
from tests.data_parallel.helpers import Calls, assert_as_one_device, splitting, unproven

pytestmark = pytest.mark.filterwarnings("error::lightning_lockstep.LockstepWarning")
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    values: torch.Tensor
    names: list
    size: int = field(init=False, default=9)


class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x @ mask)


@pytest.mark.parametrize(
    ("samples", "devices", "expected"),
    [(7, 3, [3, 2, 2]), (8, 2, [4, 4]), (5, 4, [3, 2]), (3, 2, [3]), (2, 5, [2]), (1, 2, [1])],
)
def test_chunks_are_even_and_none_has_one_sample_unless_the_batch_has(samples, devices, expected):
    assert chunk_sizes(samples, devices) == expected


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 6, 7])
def test_nested_structures_come_back_as_they_went(samples):
    x, names = torch.randn(samples, 5), [f"s{i}" for i in range(samples)]
    ragged = [torch.randn(i + 8) for i in range(samples)]
    given = {"record": Record(x, names), "pair": Pair(x + 1, None), "ragged": ragged, "array": np.arange(samples)}
    rows = []

    def echo(_, given, *, scale, shape):
        record = given["record"]
        assert len(record.values) == len(record.names) == len(given["ragged"]) == len(given["array"])
        assert (record.size, shape) == (9, (2, 3))
        rows.append(len(record.names))
        return {**given, "scaled": record.values * scale, "tag": "same"}

    model = Calls(echo)
    with splitting(model, 3):
        found = model(given, scale=torch.tensor(2.0), shape=(2, 3))
    sizes = chunk_sizes(samples, 3)
    assert sorted(rows[-len(sizes) :], reverse=True) == sizes
    assert (found["record"].names, found["tag"], type(found["pair"])) == (names, "same", Pair)
    torch.testing.assert_close(
        [found["record"].values, found["pair"], found["ragged"], found["array"], found["scaled"]],
        [x, given["pair"], ragged, given["array"], 2 * x],
    )


def test_a_list_of_batches_is_no_list_of_samples():
    model = Calls(lambda self, pair: [pair[0] * self.weight, pair[1]])
    for samples in (2, 4):
        pair = [torch.randn(samples, 3), torch.randn(samples, 3)]
        with splitting(model):
            torch.testing.assert_close(model(pair), [pair[0] * model.weight, pair[1]])


def test_images_of_several_sizes_are_split_by_item():
    images = [torch.randn(3, side, side) for side in (4, 5, 6, 7, 8)]
    targets = [{"boxes": torch.randn(count, 4)} for count in (1, 3, 2, 1, 2)]
    model = Calls(lambda _, images, targets: [i.sum() + t["boxes"].sum() for i, t in zip(images, targets, strict=True)])
    expected = model(images, targets)
    with splitting(model):
        torch.testing.assert_close(model(images, targets), expected)


def test_a_mask_stays_whole_when_a_short_batch_has_its_size():
    model, mask, x = Masked(4, 2), torch.randn(4, 4), torch.randn(6, 4)
    expected = model(x, mask)
    with splitting(model):
        torch.testing.assert_close([model(x, mask), model(x[:4], mask=mask)], [expected, expected[:4]])


def test_an_ambiguous_mask_is_reported_and_can_be_named():
    model, mask, x = Masked(4, 2), torch.randn(4, 4), torch.randn(4, 4)
    with pytest.warns(LockstepWarning, match="cannot be split.*unbatched"):
        assert_as_one_device(model, x, mask)
    assert_as_one_device(model, x, mask, options={"unbatched": ["mask"]})


def test_the_steps_batch_size_decides_when_a_mask_comes_first():
    x = torch.randn(7, 3)
    model = Calls(lambda self, mask, x: x @ mask * self.weight)
    assert_as_one_device(model, torch.randn(3, 3), x, options={"batch": [x]})


def test_a_chosen_batch_dimension():
    model = Calls(lambda self, x, lengths: x.cumsum(0) * self.weight * lengths[:, None])
    assert_as_one_device(model, torch.randn(6, 6, 3), torch.arange(6), options={"batch_dim": 1})
    model = Calls(lambda self, x, state: (x + state.sum(0)) * self.weight)
    assert_as_one_device(model, torch.randn(6, 3), state=torch.randn(6, 6, 3), options={"batch_dim": {"state": 1}})


def test_a_name_that_matches_nothing_is_reported():
    model = nn.Linear(2, 2)
    with pytest.warns(LockstepWarning, match="'maks'"), splitting(model, unbatched=["maks"]):
        model(torch.ones(4, 2))


@pytest.mark.parametrize("samples", [4, 6, 7])
@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: (x * self.weight).flatten(),
        lambda self, x: (x * self.weight)[x > 0],
        lambda self, x: (x @ self.weight)[:, None].squeeze(),
        lambda self, x: (x * self.weight, self.weight),
        lambda self, x: (x * self.weight, torch.arange(5) * self.weight.sum()),
        lambda self, x: torch.stack([x * self.weight] * 5)[..., 0],
        lambda self, x: x.clone().relu_() * self.weight,
    ],
)
def test_outputs_that_are_not_a_row_a_sample(function, samples):
    x = torch.randn(samples, 3, generator=torch.Generator().manual_seed(2))
    warnings.filterwarnings("ignore", ".*right for selected rows")
    assert_as_one_device(Calls(function), x)


def test_a_statistic_over_the_batch_that_appears_after_the_proof_is_reported():
    model = Calls(lambda _, x: x.mean(0))
    with pytest.warns(LockstepWarning, match="wrong for a statistic"), unproven(), splitting(model):
        model(torch.randn(9, 3))


def test_a_replica_may_change_its_chunk_in_place():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2))
    x = torch.randn(6, 3, requires_grad=True)
    with splitting(model, 3):
        model(x * 1).sum().backward()
    torch.testing.assert_close(x.grad, (x > 0) * model[1].weight.sum(0))


def test_a_returned_batch_size_is_the_whole_batchs():
    model = Calls(lambda _, x: (x, len(x), 4))
    with splitting(model):
        assert [model(torch.ones(samples))[1:] for samples in (8, 7, 6)] == [(8, 4), (7, 4), (6, 4)]


def test_scalars_become_a_weighted_mean_with_one_warning():
    model, x = Calls(lambda self, x: {"loss": (x * self.weight).mean(), "plain": x.mean().item()}), torch.randn(7, 3)
    expected = model(x)
    with warnings.catch_warnings(record=True) as caught, splitting(model, 3):
        warnings.simplefilter("always")
        torch.testing.assert_close([model(x), model(x)], [expected, expected], rtol=1e-4, atol=1e-6)
    assert ["over tokens" in str(warning.message) for warning in caught] == [True]


def test_a_distribution_is_joined():
    model, x = Calls(lambda self, x: torch.distributions.Normal(x * self.weight, 1.0)), torch.randn(7, 3)
    expected = model(x).log_prob(x)
    with splitting(model):
        found = model(x)
    assert found.sample().shape == (7, 3)
    torch.testing.assert_close(found.log_prob(x), expected)


class Opaque:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x @ x.T, "differ in more than the batch"),
        (lambda _, x: str(len(x)), "its values differ"),
        (lambda _, x: Opaque(x), "it is a Opaque"),
        (lambda _, x: {len(x): x}, "keys differ"),
    ],
)
def test_outputs_that_cannot_be_joined_are_made_on_the_root_or_else_refused(function, reason):
    model = Calls(function)
    with pytest.warns(LockstepWarning, match=reason), splitting(model):
        model(torch.randn(9, 3))
    with pytest.raises(LockstepError, match=reason), unproven(), splitting(model):
        model(torch.randn(9, 3))


def test_an_argument_that_cannot_be_cut_runs_whole_with_the_reason():
    model = Calls(lambda _, batch: len(batch.x))
    with pytest.warns(LockstepWarning, match="Nothing was split.*Opaque"), splitting(model):
        assert model(Opaque(torch.ones(5))) == 5


@pytest.mark.parametrize("samples", [4, 5])
def test_transformers_outputs(samples):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=11, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.randint(11, (samples, 6))
    batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
    expected = copy.deepcopy(model)(**batch, output_hidden_states=True)
    with pytest.warns(LockstepWarning, match="scalar|hooks_installed"), splitting(model):
        model(**batch, output_hidden_states=True)
        found = model(**batch, output_hidden_states=True)
    assert type(found) is type(expected)
    torch.testing.assert_close(
        *([o.loss, o["logits"], o.hidden_states, o.past_key_values.layers[1].keys] for o in (found, expected))
    )
