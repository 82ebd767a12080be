"""Submodules are skipped once they are known to make no reduction, and batches may have any structure."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from lightning_lockstep.data.partition import BatchPlan
from tests.losses.forms import errors, masked
from tests.losses.in_turn import CLASSES, Network, Rank, as_step, compare, samples

COUNTS = [[4, 4], [4, 4], [4, 4], [3, 1]]
PLAN = BatchPlan.of([4, 4], 0)


def calls_followed(make_network, step):
    """In the first step and in the second."""
    rank, counts = Rank(2, make_network), []
    for _ in range(2):
        rank.forward(step, default_collate(samples(4)), PLAN)
        counts.append(rank.losses.recorder.tape.calls)
        rank.losses.recorder.release()
    return counts


def test_what_is_followed_does_not_grow_with_the_depth():
    def deep(depth):
        class Deep(Network):
            def build(self):
                self.layers.extend(nn.Linear(CLASSES, CLASSES) for _ in range(depth))

        return calls_followed(Deep, as_step(lambda m, s, b: s.mean()))

    assert (deep(1), deep(20)) == ([5, 1], [24, 1])


class Router(nn.Linear):
    """It leaves a term of the loss in an attribute, from its call number `first` on."""

    first = calls = 0
    balance = 0

    def forward(self, x):
        self.calls += 1
        if self.calls > self.first:
            self.balance = super().forward(x).softmax(-1).mean((0, 1)).square().sum()
        return x


class Routed(Network):
    def build(self):
        self.layers.insert(2, nn.Sequential(Router(6, 2)))


def with_balance(m, s, b):
    return masked(s, b) + m.layers[2][0].balance


def test_a_term_that_a_submodule_leaves_behind_is_followed():
    outcome = compare(as_step(with_balance), COUNTS, make_network=Routed)
    assert outcome.is_exact and not outcome.notices, outcome


def test_a_term_that_a_skipped_submodule_takes_on_is_named_and_then_followed(monkeypatch):
    monkeypatch.setattr(Router, "first", 1)
    rank, formulas = Rank(2, Routed), []
    for _ in range(4):
        rank.forward(as_step(with_balance), default_collate(samples(4)), PLAN)
        formulas.append((len(rank.local.formula.terms), len(rank.local.formula.remarks)))
    assert formulas == [(1, 0), (1, 1), (2, 0), (2, 0)]


def test_features_that_a_hook_has_kept_are_rows():
    class Hooked(Network):
        def build(self):
            self.layers[1].register_forward_hook(lambda layer, inputs, output: vars(self).update(features=output))

    outcome = compare(as_step(lambda m, s, b: m.features.abs().sum()), COUNTS, make_network=Hooked)
    assert outcome.is_exact and not outcome.notices, outcome


@pytest.mark.parametrize("counts", [COUNTS, [[2, 2], [2, 2], [2, 1]], [[5, 5], [5, 5]]])
def test_recurrent_and_attention_layers_keep_their_rows(counts):
    class Sequences(Network):
        def build(self):
            self.recurrent = nn.LSTM(CLASSES, 4, num_layers=2)
            self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)

    def loss(m, s, b):
        steps, (hidden, _) = m.recurrent(s.transpose(0, 1))
        return m.attention(steps)[-1].tanh().sum() + (hidden[-1] * b["worth"][:, None]).sum()

    outcome = compare(as_step(loss), counts, make_network=Sequences)
    assert outcome.is_exact and not outcome.notices, outcome


def test_attention_that_takes_the_batch_for_its_sequence_is_named():
    class Mistaken(Network):
        def build(self):
            self.layers.insert(2, nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0))

    outcome = compare(as_step(lambda m, s, b: masked(s, b)), COUNTS, make_network=Mistaken)
    assert not outcome.is_exact and ["relates samples" in notice for notice in outcome.notices] == [True]


def test_torch_s_fused_path_stays_on_from_the_first_batch(monkeypatch):
    class Encoder(Network):
        def build(self):
            self.layers.insert(2, nn.TransformerEncoderLayer(6, 2, 8, batch_first=True))
            self.eval()

    calls, fused = [], torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or fused(*args))
    with torch.no_grad():
        calls_followed(Encoder, as_step(lambda m, s, b: masked(s, b)))
    assert len(calls) == 2


def test_a_copy_of_a_watched_module_is_plain_and_so_is_the_module_at_the_end():
    class Recurrent(Network):
        def build(self):
            self.recurrent = nn.GRU(2, 2)  # Its state has every attribute.

    rank = Rank(2, Recurrent)
    recurrent = rank.network.recurrent
    assert [each._compiled_call_impl for each in (copy.deepcopy(recurrent), pickle.loads(pickle.dumps(recurrent)))] == [
        None
    ] * 2
    rank.losses.recorder.close()
    assert not any("_compiled_call_impl" in vars(module) for module in rank.network.modules())


def test_the_step_may_use_modes_of_its_own():
    def loss(m, s, b):
        with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
            return masked(m(b["x"]), b)

    assert compare(as_step(loss), COUNTS).is_exact
    assert torch._C._len_torch_function_stack() == 0


def as_graphs(chosen):
    """The unmasked steps of each sample are a chain of nodes."""
    nodes = torch.cat([sample["x"][sample["mask"]] for sample in chosen])
    owners = torch.cat([torch.full((int(sample["mask"].sum()),), place) for place, sample in enumerate(chosen)])
    starts = (owners[1:] == owners[:-1]).nonzero()[:, 0]
    worth = torch.stack([sample["worth"] for sample in chosen])
    return {"x": nodes, "edges": torch.stack([starts, starts + 1]), "owners": owners, "worth": worth}


def passed_on(s, b):
    return s + torch.zeros_like(s).index_add_(0, b["edges"][1], s[b["edges"][0]])


def by_graph(s, b):
    return s.new_zeros(len(b["worth"]), CLASSES).index_add_(0, b["owners"], s)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, s, b: passed_on(s, b).square().mean(),
        lambda m, s, b: (by_graph(passed_on(s, b), b).sum(1) - b["worth"]).square().sum(),
        lambda m, s, b: torch.stack([s[b["owners"] == graph].mean().exp() for graph in range(len(b["worth"]))]).mean(),
    ],
)
@pytest.mark.parametrize("counts", [COUNTS, [[2, 2], [2, 2], [2, 2]]])
def test_a_batch_of_graphs(loss, counts):
    outcome = compare(as_step(loss), counts, collate=as_graphs)
    assert outcome.is_exact and not outcome.notices, outcome


def test_a_batch_with_a_list_of_targets_of_any_length():
    def collate(chosen):
        boxes = [{"boxes": sample["y"][sample["rare"]]} for sample in chosen]
        return {"x": torch.stack([sample["x"] for sample in chosen]), "targets": boxes}

    def loss(m, s, b):
        count = max(sum(len(target["boxes"]) for target in b["targets"]), 1)
        found = torch.cat([scores[: len(each["boxes"])] for scores, each in zip(s, b["targets"], strict=True)])
        return (found - torch.cat([each["boxes"] for each in b["targets"]])).abs().sum() / count

    outcome = compare(as_step(loss), [[4, 4], [2, 2], [4, 2]], collate=collate)
    assert outcome.is_exact and not outcome.notices, outcome


def test_a_batch_of_texts_that_the_step_turns_into_tensors():
    def collate(chosen):
        return [repr([sample["x"].tolist(), sample["y"].tolist()]) for sample in chosen]

    def step(m, texts):
        x, y = (torch.tensor(each, dtype=torch.float64) for each in zip(*map(eval, texts), strict=True))
        return errors(m(x), {"y": y}).sum()

    outcome = compare(step, COUNTS, collate=collate)
    assert outcome.is_exact and not outcome.notices, outcome


def test_a_constant_that_comes_with_each_batch_counts_once():
    def collate(chosen):
        return {**default_collate(chosen), "by class": torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64)}

    def loss(m, s, b):
        return (s.square() * b["by class"]).sum() / b["by class"].sum()

    outcome = compare(as_step(loss), [[4, 4], [4, 2]], collate=collate)
    assert outcome.is_exact and not outcome.notices, outcome


@pytest.mark.parametrize("counts", [COUNTS, [[5, 5], [5, 5]]])
def test_packed_sequences_and_the_weights_of_attention(counts):
    class Sequences(Network):
        def build(self):
            self.recurrent = nn.GRU(CLASSES, 4, batch_first=True)
            self.attention = nn.MultiheadAttention(CLASSES, 1)

    def loss(m, s, b):
        packed = nn.utils.rnn.pack_padded_sequence(s, b["mask"].sum(1), batch_first=True, enforce_sorted=False)
        _, weights = m.attention(*[s.transpose(0, 1)] * 3)
        return (m.recurrent(packed)[1][0] * b["worth"][:, None]).sum() + weights.square().sum((1, 2)).mean()

    outcome = compare(as_step(loss), counts, make_network=Sequences)
    assert outcome.is_exact and not outcome.notices, outcome


def test_a_watched_module_can_be_scripted():
    rank = Rank(2, Network)
    x = samples(1)[0]["x"]
    torch.testing.assert_close(torch.jit.script(rank.network)(x), rank.network(x))


def test_a_number_that_was_read_keeps_no_graph_alive():
    def step(m, b):
        hidden = m(b["x"]).exp()  # Its graph holds it for the backward.
        references.append(weakref.ref(hidden))
        hidden.square().mean().sqrt().item()
        del hidden
        assert references[-1]() is None
        return m(b["x"]).mean()

    references = []
    assert compare(step, COUNTS).is_exact
