"""Samplers as users reach and write them under ddp, and ranks whose loaders differ."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from lightning_lockstep.data import epoch_plan
from lightning_lockstep.errors import ReplicaMismatchError
from tests.ranks import run_ranks, try_ranks
from tests.toys import Stream, Toy, assert_all_equal, fitted, loader, notices, plain, rank, stands_in, trainer, weights


class Evaluates(Toy):
    def validation_step(self, ids, index):
        self.log("loss", self.loss(ids), batch_size=len(ids))

    def predict_step(self, ids, index):
        return ids


def fit_validate_predict(make, strategy=None, model=Evaluates, **options):
    built, run = model(), trainer(strategy, **{"max_epochs": 2, **options})
    torch.manual_seed(3)
    run.fit(built, make(), make())
    loss, predictions = run.callback_metrics["loss"].double().view(1), run.predict(built, make())
    return torch.cat([weights(built), loss, *predictions])


class Rotating:
    def __init__(self, length=11):
        self.length, self.offset, self.epoch = length, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((index + self.offset + self.epoch) % 11 for index in range(self.length))

    def __len__(self):
        return self.length


class Batches(BatchSampler):
    pass


def test_the_trainer_s_samplers_act_as_under_ddp():
    class Looks(Evaluates):
        def on_validation_start(self):
            for data in (self.trainer.train_dataloader, self.trainer.val_dataloaders):
                for sampler in (data.sampler, getattr(data.batch_sampler, "sampler", data.sampler)):
                    sampler.set_epoch(7)
                    assert isinstance(sampler, DistributedSampler)
                    assert (sampler.epoch, sampler.rank, sampler.num_replicas) == (7, rank(), 3)
                    assert len(sampler) == sampler.num_samples == len(pickle.loads(pickle.dumps(sampler))) == 4
                    assert getattr(copy.deepcopy(sampler), "length", 11) == 11
            self.own = list(self.trainer.val_dataloaders.sampler)

        def loss(self, ids):
            return super().loss(ids.view(-1))

        def validation_step(self, ids, index):
            pass

    def look():
        results = []
        for make in (
            lambda: loader(11, 2),
            lambda: loader(11, 2, sampler=Rotating()),
            lambda: loader(11, None),
            lambda: DataLoader(torch.arange(11), batch_sampler=Batches(Rotating(), 2, False)),
        ):
            trainer().fit(model := Looks(), loader(11, 2, shuffle=True), make())
            results.append(model.own)
        return results

    # The sampler of a loader that does not batch gives the last rank a sample to stand in on.
    for by_rank, repeats in zip(zip(*run_ranks(look, 3), strict=True), ([], [], [9], []), strict=True):
        assert sorted(itertools.chain(*by_rank)) == sorted([*range(11), *repeats])


def test_what_a_hook_sets_on_the_samplers_takes_effect():
    def train(strategy, size):
        class Steers(Toy):
            def on_train_epoch_start(self):
                data = self.trainer.train_dataloader
                data.sampler.set_epoch(3 * self.current_epoch)
                data.sampler.offset += 1
                data.sampler.length = (11, 6, 9)[self.current_epoch]
                data.batch_sampler.batch_size = size * (1, 1, 2)[self.current_epoch]

            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        return fitted(Steers(), loader(11, size, sampler=Rotating()), strategy, max_epochs=3)

    assert_all_equal(run_ranks(lambda: train(None, 2)), train("auto", 4))


def agreed(number):
    value = torch.tensor(number)
    if dist.is_initialized():
        dist.broadcast(value, 0)
    return int(value)


class SharesItsSeed:
    """Makes a collective for its length, at its start, and again along the way."""

    def __iter__(self):
        for count in (6, 5):
            generator = torch.Generator().manual_seed(agreed(torch.randint(1000, ()).item()))
            yield from torch.randperm(11, generator=generator)[:count].tolist()

    def __len__(self):
        return agreed(11)


class Endless:
    def __iter__(self):
        for start in itertools.count():
            yield from range(agreed(start % 5), 11)


class AsksForItsLength(Dataset):
    def __len__(self):
        return agreed(7)

    def __getitem__(self, index):
        return torch.tensor(index)


class StreamAsksForItsLength(IterableDataset):
    def __len__(self):
        return agreed(7)

    def __iter__(self):
        return iter(torch.arange(7))


def test_samplers_and_lengths_may_make_collectives(tmp_path):
    class Peeks(Evaluates):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1 and not isinstance(self.trainer.train_dataloader.dataset, IterableDataset):
                len(self.trainer.train_dataloader), len(self.trainer.train_dataloader.sampler)

    def train(strategy, size):
        def run(make, **options):
            saves = ModelCheckpoint(tmp_path / str(size), every_n_train_steps=1, enable_version_counter=False)
            options.update(callbacks=[saves], enable_checkpointing=True, num_sanity_val_steps=0)
            return fit_validate_predict(lambda: make(size), strategy, **{"model": Peeks, **options})

        limits = {"limit_train_batches": 7, "limit_val_batches": 5, "limit_predict_batches": 5}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(epoch_plan, "_STEPS_PER_BLOCK", 2)
            patch.setattr(epoch_plan, "_STEPS_AHEAD", 1)
            return [
                run(lambda b: loader(11, b, sampler=SharesItsSeed())),
                run(lambda b: loader(11, b, sampler=SharesItsSeed(), num_workers=1), max_epochs=1),
                run(lambda b: DataLoader(AsksForItsLength(), b, shuffle=True)),
                run(lambda b: DataLoader(StreamAsksForItsLength(), b)),
                run(lambda b: loader(11, b, sampler=Endless()), model=Evaluates, **limits),
            ]

    results = run_ranks(lambda: train({"shard_iterables": True}, 2), 3)
    for *by_rank, expected in zip(*results, train("auto", 6), strict=True):
        assert_all_equal(by_rank, expected, 1e-6)


def test_streams_of_unequal_lengths_may_make_collectives_for_them():
    class Sized(Stream):
        def __len__(self):
            return agreed(0) + self.lengths[rank()]

    results = run_ranks(lambda: fitted(Toy(), DataLoader(Sized([5, 2]), 2)))
    assert_all_equal(results, plain(Toy(), [[0, 1, 5, 6], [2, 3], [4]]))


def test_a_resume_finds_its_place_in_a_later_block(tmp_path):
    def train(checkpoint=None, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(epoch_plan, "_STEPS_PER_BLOCK", 2)
            patch.setattr(epoch_plan, "_STEPS_AHEAD", 1)
            torch.manual_seed(3)
            run, model = trainer(max_epochs=2, **options), Toy()
            run.fit(model, loader(31, 2 + rank(), shuffle=True), ckpt_path=checkpoint)
            run.save_checkpoint(tmp_path / "last.ckpt")
        return weights(model)

    for unbroken, _, resumed in run_ranks(lambda: (train(), train(max_steps=5), train(tmp_path / "last.ckpt"))):
        assert torch.equal(resumed, unbroken)


def test_an_order_is_the_same_in_blocks_of_any_length():
    def train(strategy, size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(epoch_plan, "_STEPS_PER_BLOCK", 2)
            patch.setattr(epoch_plan, "_STEPS_AHEAD", 1)
            generator = torch.Generator().manual_seed(1)
            results = [
                fit_validate_predict(lambda options=options: loader(23, size, shuffle=True, **options), strategy)
                for options in ({}, {"drop_last": True}, {"generator": generator})
            ]
            own = loader(4 if rank() else 11, 2) if strategy is None else None
            return results, own and fitted(Toy(), own, use_distributed_sampler=False)

    (first, own), (second, _) = run_ranks(lambda: train(None, 2))
    for *by_rank, expected in zip(first, second, train("auto", 4)[0], strict=True):
        assert_all_equal(by_rank, expected, 1e-6)
    assert_all_equal([own], plain(Toy(), [[0, 1, 0, 1], [2, 3, 2, 3], [4, 5], [6, 7], [8, 9], [10]]))


class Pairs(Toy):
    def training_step(self, batch, index):
        return self.loss(batch["a"]) + 2 * self.loss(batch["b"])


def test_unequal_batch_sizes_make_one_joint_batch():
    sizes = [2, 5, 3]

    class Fits(Evaluates):
        def on_train_batch_start(self, ids, index):
            assert self.trainer.world_size == 1 or stands_in(self) or len(ids) <= sizes[rank()]

    def train(strategy, size):
        makers = [
            lambda: loader(23, size, shuffle=True),
            lambda: loader(29, size, drop_last=True),
            lambda: loader(21, size),
            lambda: loader(4, size),
            lambda: DataLoader(torch.arange(17), batch_sampler=BatchSampler(range(17), size, False)),
        ]
        pairs = CombinedLoader({"a": loader(20, size), "b": loader(40, 2 * size)})
        return [*(fit_validate_predict(make, strategy, Fits) for make in makers), fitted(Pairs(), pairs, strategy)]

    for *by_rank, expected in zip(*run_ranks(lambda: train(None, sizes[rank()]), 3), train("auto", 10), strict=True):
        assert_all_equal(by_rank, expected, 1e-6)


def test_a_rank_without_samples_borrows_no_more_than_its_own_batch_size():
    class Fits(Toy):
        def on_train_batch_start(self, ids, index):
            assert len(ids) <= 2 + 4 * rank()

    assert_all_equal(run_ranks(lambda: fitted(Fits(), loader(11, 2 + 4 * rank()))), plain(Toy(), loader(11, 8)))


def batched_by(sampler):
    return DataLoader(torch.arange(11), batch_sampler=sampler)


@pytest.mark.parametrize(
    ("make", "strategy", "message"),
    [
        (lambda r: loader(11, 2 + r), {"split_batches": True}, "2 on rank 0 and 3 on rank 1, but with split_batches"),
        (lambda r: batched_by(Batches(range(11), 2 + r, False)), None, "batch sampler's batches are dealt out whole"),
        (lambda r: loader(11, drop_last=r == 1), None, "drop_last is False on rank 0 and True on rank 1"),
        (lambda r: loader(11, sampler=range(r, 11, 2)), None, "sampler's length is 6 on rank 0 and 5 on rank 1"),
        (lambda r: loader(sampler=DistributedSampler(range(11), 2, 1) if r else None), None, "Only some ranks'"),
        (lambda r: [loader()] * (1 + r), None, "Every rank needs as many loaders"),
        (lambda r: DataLoader(Stream([4]), 2 + r), {"shard_iterables": True}, "rank 0 makes all the batches"),
    ],
)
def test_loaders_that_cannot_be_joined_are_refused_by_their_cause(make, strategy, message):
    for outcome in try_ranks(lambda: fitted(Toy(), make(rank()), strategy)):
        assert message in outcome.error
        assert ReplicaMismatchError.__name__ in outcome.error
        assert "is_global_zero" not in outcome.error


def test_samplers_that_seem_to_differ_by_rank_are_reported():
    def train():
        ranked = Rotating()
        ranked.rank = rank()
        with notices() as texts:
            fitted(Toy(), loader(sampler=ranked))
            result = fitted(Toy(), batched_by([[0, 1], [2], [3, 4]] if rank() == 0 else [[0, 1, 2, 3, 4]]))
        return result, texts

    (first, texts), (second, _) = run_ranks(train)
    assert_all_equal([first, second], plain(Toy(), [[0, 1, 2], [3, 4]]))
    assert ["use_distributed_sampler=False" in text for text in texts] == [True, True]
