"""Data that the user has sharded, or not at all: each sample counts once in logged values and Metrics."""

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, plain, rank, trainer, world_size


class Counts(Toy):
    def build(self):
        self.total, self.total_at_end = SumMetric(), SumMetric()
        self.kept = []

    def own_part(self, ids):
        return ids

    def test_step(self, ids, index):
        ids = self.own_part(ids)
        self.kept.append(ids)
        self.total.update(ids + 1)
        self.log("total", self.total)
        self.log("count", float(len(ids)), reduce_fx="sum", sync_dist=isinstance(self, TakesItsPart))
        self.log("synced", (ids + 1).sum().double(), reduce_fx="sum", sync_dist=True)
        self.log("loss", self.loss(ids), batch_size=len(ids))

    def on_test_epoch_end(self):
        ids = torch.cat(self.kept)
        self.log("count at the end", float(len(ids)), reduce_fx="sum", sync_dist=True)
        self.log("mean at the end", ids.double().mean(), sync_dist=True)


def logged(data, strategy=None, model=Counts, **options):
    return trainer(strategy, **options).test(model(), data, verbose=False)[0]


def test_a_distributed_sampler_s_padding_does_not_count():
    counts_and_sizes = [(7, 2), (7, 3), (8, 1), (2, 2)]

    def evaluate():
        results = []
        for count, size in counts_and_sizes:
            results.append(logged(loader(count, size, sampler=DistributedSampler(range(count), 3, rank()))))
        wrapped = DistributedSamplerWrapper(range(7), num_replicas=3, rank=rank())
        return [*results, logged(loader(7, 2, sampler=wrapped))]

    expected = [logged(loader(count), "auto") for count in (7, 7, 8, 2, 7)]
    assert run_ranks(evaluate, 3) == [[pytest.approx(each) for each in expected]] * 3


def test_training_leaves_out_a_distributed_sampler_s_padding():
    def train():
        sampler = DistributedSampler(range(7), 2, rank(), shuffle=False)
        return [fitted(Toy(), loader(7, size, sampler=sampler)) for size in (2, 3)]

    for *by_rank, size in zip(*run_ranks(train), (4, 6), strict=True):
        assert_all_equal(by_rank, plain(Toy(), loader(7, size)))


def test_padding_that_must_stay_or_cannot_be_found_gets_a_notice():
    class Normed(Toy):
        def build(self):
            self.body = nn.Sequential(self.body, nn.BatchNorm1d(4))

    class Reversed(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    def train():
        with notices() as told:
            for model, kind in ((Normed, DistributedSampler), (Toy, Reversed)):
                fitted(model(), loader(7, 2, sampler=kind(range(7), 2, rank())))
        return [text for text in told if "DistributedSampler repeats" in text]

    kept, hidden = run_ranks(train)[0]
    assert "BatchNorm may refuse" in kept
    assert "they count twice" in hidden


class TakesItsPart(Counts):
    def own_part(self, ids):
        return ids[self.global_rank :: self.trainer.world_size]


def test_a_whole_set_on_each_rank_counts_once_unless_the_step_shards_it():
    def evaluate():
        whole = [logged(loader(8, 4), model=model, use_distributed_sampler=False) for model in (Counts, TakesItsPart)]
        with notices() as told:
            stream = logged(iter(torch.arange(8).view(2, 4)))
        assert not told
        own = DataLoader(torch.arange(rank(), 8, world_size()), 2)
        return [*whole, stream, logged(own, use_distributed_sampler=False)]

    assert run_ranks(evaluate) == [[pytest.approx(logged(loader(8, 4), "auto"))] * 4] * 2


def test_a_rank_without_any_batch_stands_in_for_one_that_counts_for_nothing():
    class UpdatesAtTheEnd(Counts):
        def on_test_epoch_end(self):
            super().on_test_epoch_end()
            self.total_at_end.update(torch.cat(self.kept) + 1)
            self.log("total at the end", self.total_at_end)

    expected = logged(loader(2), "auto", UpdatesAtTheEnd)
    assert run_ranks(lambda: logged(loader(2), model=UpdatesAtTheEnd), 3) == [pytest.approx(expected)] * 3


def test_results_that_agree_by_chance_count_after_all_and_a_plain_sum_counts_once_anyway():
    class Scores(Toy):
        def test_step(self, ids, index):
            own = ids[self.global_rank :: self.trainer.world_size]
            self.log("hits", float((own > 8).sum()), reduce_fx="sum", sync_dist=True)
            self.log("scored", float(len(own)), reduce_fx="sum", sync_dist=True)
            self.log("accuracy", float((own > 8).double().mean()), batch_size=len(own), sync_dist=True)
            self.log("loaded", float(len(ids)), reduce_fx="sum")

    expected = {"hits": 3, "scored": 12, "accuracy": 0.25, "loaded": 12}
    results = run_ranks(lambda: logged(loader(12, 4), model=Scores, use_distributed_sampler=False))
    assert results == [pytest.approx(expected)] * 2


def test_a_recipe_that_cuts_the_padding_off_by_itself_keeps_it_after_the_sanity_check_or_is_told():
    class Interleaves(Toy):
        def on_validation_epoch_start(self):
            self.kept = []

        def validation_step(self, ids, index):
            self.kept += ids.tolist()

        def on_validation_epoch_end(self):
            torch.distributed.all_gather_object(parts := [None, None], self.kept)
            self.kept = [each for pair in zip(*parts, strict=False) for each in pair][:11]

    def evaluate():
        data = loader(11, 2, sampler=DistributedSampler(range(11), 2, rank(), shuffle=False))
        trainer(num_sanity_val_steps=2).fit(model := Interleaves(), loader(4), data)
        with notices() as told:
            trainer().validate(Interleaves(), data, verbose=False)
        return model.kept, ["loses samples" in text for text in told]

    assert run_ranks(evaluate)[0] == (list(range(11)), [True])


def test_padding_inside_a_wrapper_gets_a_notice():
    class Prefetches:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    def evaluate():
        with notices() as told:
            logged(Prefetches(loader(7, 2, sampler=DistributedSampler(range(7), 2, rank()))))
        return ["they count twice" in text for text in told]

    assert run_ranks(evaluate)[0] == [True]
