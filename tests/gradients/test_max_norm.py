"""Embeddings with `max_norm`, which shrink the rows that they look up."""

import copy

import torch
from torch import nn

from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, stands_in, trainer, weights

SHARDED = {"shard_optimizer": True, "transport": "distributed"}


class Table(Toy):
    def build(self):
        self.table = self.make_table()
        self.table.weight.data.mul_(3)

    def make_table(self):
        return nn.Embedding(60, 4, max_norm=1.0)

    def look_up(self, ids):
        # A stand-in's rows must stay as they are, even if nobody else looks them up.
        return self.table(ids % 17 + 40 * stands_in(self)) + self.table(input=ids % 3)

    def hidden(self, ids):
        return super().hidden(ids) + self.look_up(ids)

    def validation_step(self, ids, index):
        self.table(ids + 20)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.2, weight_decay=0.1)


class SparseBag(Table):
    def make_table(self):
        return nn.EmbeddingBag(60, 4, max_norm=2.0, norm_type=1.0, sparse=True)

    def look_up(self, ids):
        return self.table(torch.stack([ids, ids // 2], 1).flatten().int(), torch.arange(len(ids)).int() * 2)

    def validation_step(self, ids, index):
        self.look_up(ids + 30)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


class Shifted(nn.Embedding):
    def forward(self, input):
        return super().forward(input + 2)


class FrozenSubclass(Table):
    def make_table(self):
        return Shifted(60, 4, max_norm=1.0).requires_grad_(False)

    def on_train_end(self):
        copy.deepcopy(self.table)(torch.tensor([50]))
        if self.global_rank == 0:
            self.table(torch.tensor([45]))


class Manual(Table):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, ids, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(ids))
        self.optimizers().step()


CASES = [
    (Table, {}, {}),
    (Table, SHARDED, {}),
    (Table, {}, {"accumulate_grad_batches": 2, "val_check_interval": 3, "num_sanity_val_steps": 1}),
    (SparseBag, {}, {}),
    (SparseBag, {"transport": "distributed"}, {"accumulate_grad_batches": 3}),
    (FrozenSubclass, {}, {}),
    (Manual, {"shard_optimizer": False}, {}),
]


def test_tables_are_one_process_s():
    def fit(kind, strategy, options, size):
        model = kind()
        trainer(strategy).validate(model, loader(11, size), verbose=False)
        trainer(strategy, max_epochs=2, **options).fit(model, loader(25, size), loader(14, size))
        assert "forward" not in vars(model.table)
        return weights(model)

    found = run_ranks(lambda: [fit(*case, 2) for case in CASES], 3)
    for (kind, _, options), *by_rank in zip(CASES, *found, strict=True):
        assert_all_equal(by_rank, fit(kind, "auto", options, 6))


def test_replicas_stay_equal_in_float32_and_a_tied_table_is_named():
    class Narrow(Table):
        def make_table(self):
            return nn.Embedding(60, 300, max_norm=7.0)

        def errors(self, ids):
            return sum(self.table(ids * 7 % 60) for _ in range(1 + self.global_rank)).sin().mean(1)

    class Tied(Table):
        def build(self):
            super().build()
            self.decoder = nn.Linear(4, 60, bias=False)
            self.decoder.weight = self.table.weight

    def work():
        narrow = fitted(Narrow().float(), loader(200, 16), {"unused_parameters": "ignore"})
        with notices() as told:
            fitted(Tied(), loader())
        return narrow, told

    (first, told), (second, _) = run_ranks(work)
    assert torch.equal(first, second)
    assert ["'table.weight' has a max_norm and is tied" in text for text in told] == [True]
