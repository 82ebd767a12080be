"""Every sample once, in one process's order."""

import itertools
import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    WeightedRandomSampler,
    random_split,
)

from lightning_lockstep.data import epoch_plan
from tests.ranks import run_ranks, try_ranks
from tests.toys import (
    Stream,
    Toy,
    assert_all_equal,
    fitted,
    loader,
    notices,
    plain,
    rank,
    stands_in,
    trainer,
    transports_in_turn,
    weights,
)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def seen_and_weights(make_loader, strategy=None, model=Toy, **options):
    built = model()
    torch.manual_seed(3)
    return fitted(built, make_loader(), strategy, **{"max_epochs": 2, **options}), built.seen


def flat(batches):
    return sorted(index for batch in batches for index in batch)


class Countdown:
    def __iter__(self):
        return iter(range(10, -1, -1))

    def __len__(self):
        return 11


class NeedsArguments(DataLoader):
    def __init__(self, count, size):
        super().__init__(torch.arange(count), batch_size=size)

    def __iter__(self):
        return (batch + 1 for batch in super().__iter__())


class BatchesByItself(DataLoader):
    def __iter__(self):
        indices = iter(self.sampler)
        while batch := list(itertools.islice(indices, self.batch_size)):
            yield self.dataset[batch]


LOADERS = {
    "in order": lambda b: loader(11, b),
    "smaller than the world": lambda b: loader(1, b),
    "drop_last": lambda b: loader(11, b, drop_last=True),
    "global seed": lambda b: loader(11, b, shuffle=True),
    "own generator": lambda b: loader(11, b, shuffle=True, generator=seeded(5)),
    "weighted": lambda b: loader(11, b, sampler=WeightedRandomSampler(range(1, 12), 13, generator=seeded(1))),
    "custom sampler": lambda b: loader(11, b, sampler=Countdown()),
    "workers": lambda b: loader(13, b, shuffle=True, num_workers=1),
    "persistent workers": lambda b: loader(13, b, shuffle=True, num_workers=2, persistent_workers=True),
    "subclass": lambda b: NeedsArguments(13, b),
    "subclass that batches": lambda b: BatchesByItself(torch.arange(12), batch_size=b),
}


@pytest.mark.parametrize(("split", "transport"), transports_in_turn([False, True]))
def test_samples_and_weights_are_one_process_s(transport, split):
    def train():
        strategy = {"transport": transport, "split_batches": split}
        return {n: seen_and_weights(lambda m=make: m(6 if split else 2), strategy) for n, make in LOADERS.items()}

    results = run_ranks(train, 3)
    for name, make in LOADERS.items():
        expected, seen = seen_and_weights(lambda make=make: make(6), "auto")
        assert flat(batch for result in results for batch in result[name][1]) == flat(seen), name
        assert_all_equal([result[name][0] for result in results], expected)


@pytest.mark.parametrize("options", [{"limit_train_batches": 2}, {"limit_train_batches": 0.5}, {"max_steps": 5}])
def test_limits_count_global_batches(options):
    def train(strategy, size):
        return seen_and_weights(lambda: loader(15, size, shuffle=True, generator=seeded(2)), strategy, **options)[0]

    assert_all_equal(run_ranks(lambda: train(None, 2)), train("auto", 4))


BUCKETS = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(torch.arange(11), batch_sampler=BUCKETS),
        lambda: DataLoader(torch.arange(11), sampler=BUCKETS, batch_size=None),
        lambda: DataLoader([torch.tensor(batch) for batch in BUCKETS], batch_size=None),
    ],
)
def test_batches_of_a_batch_sampler_stay_whole(make):
    first, second = run_ranks(lambda: seen_and_weights(make, max_epochs=1))
    assert (first[1], second[1]) == (BUCKETS[::2], BUCKETS[1::2])
    assert_all_equal([first[0], second[0]], plain(Toy(), [range(4), range(4, 10), [10]]))


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor])
def test_samples_are_counted_by_their_indices_whatever_holds_them(kind):
    class TimeMajor(Toy):
        def training_step(self, steps, index):
            return self.loss(steps[0])

    def collate(samples):
        return torch.stack(samples).expand(7, -1)

    data = DataLoader(torch.arange(11), batch_sampler=[kind(batch) for batch in BUCKETS], collate_fn=collate)
    assert_all_equal(run_ranks(lambda: fitted(TimeMajor(), data)), plain(Toy(), [range(4), range(4, 10), [10]]))


def test_an_own_generator_shuffles_as_in_one_lightning_process_unless_that_leaves_the_sampler_unfinished():
    class BreaksOff(Toy):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 1 else None

    cases = [
        (11, {}, {}),
        (12, {}, {}),
        (11, {"drop_last": True}, {}),
        (12, {"num_workers": 1}, {}),
        (12, {}, {"limit_train_batches": 2}),
        (12, {}, {"max_epochs": 1}),
        (11, {}, {"model": BreaksOff}),
    ]

    def train(strategy, size):
        results = []
        for count, settings, options in cases:
            data = loader(count, size, shuffle=True, generator=seeded(5), **settings)
            results.append(seen_and_weights(lambda data=data: data, strategy, **options)[0])
        return results

    ours, alone = run_ranks(lambda: train(None, 2))[0], train("auto", 4)
    differs = [not torch.allclose(mine, theirs) for mine, theirs in zip(ours, alone, strict=True)]
    assert differs == [False, True, True, False, False, False, True]


def test_a_reloaded_loader_shuffles_as_in_a_plain_loop_and_says_so():
    def train(shuffle):
        with notices() as texts:
            result = seen_and_weights(lambda: loader(shuffle=shuffle), reload_dataloaders_every_n_epochs=1)[0]
        return result, any("A reloaded training loader" in text for text in texts)

    shuffled, in_order = zip(*run_ranks(lambda: (train(True), train(False))), strict=True)
    oracle = Toy()
    torch.manual_seed(3)
    batches = [batch for _ in range(2) for batch in loader(11, 4, shuffle=True)]
    assert_all_equal([result for result, _ in shuffled], plain(oracle, batches))
    assert (shuffled[0][1], in_order[0][1]) == (True, False)


def test_an_endless_sampler_is_drawn_in_parts():
    class Endless:
        def __iter__(self):
            return itertools.cycle(range(11))

    def train(strategy, size):

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(epoch_plan, "_STEPS_PER_BLOCK", 2)
            patch.setattr(epoch_plan, "_STEPS_AHEAD", 1)
            return fitted(Toy(), loader(11, size, sampler=Endless(), num_workers=1), strategy, max_steps=9)

    assert_all_equal(run_ranks(lambda: train(None, 2)), train("auto", 4))


def test_the_user_s_own_sharding_is_respected():
    def train():
        sampler = DistributedSampler(range(7), num_replicas=2, rank=rank(), shuffle=True)
        own = seen_and_weights(lambda: loader(7, 2, sampler=sampler))[1]
        expected = [sampler.set_epoch(epoch) or list(sampler) for epoch in (0, 1)]
        real = 4 - rank()  # Rank 1's last sample is the sampler's padding.
        assert [i for batch in own for i in batch] == expected[0][:real] + expected[1][:real]
        uneven = DataLoader(torch.arange(3) if rank() else torch.arange(3, 10), batch_size=2)
        return seen_and_weights(lambda: uneven, use_distributed_sampler=False, max_epochs=1)[0]

    assert_all_equal(run_ranks(train), plain(Toy(), [[3, 4, 0, 1], [5, 6, 2], [7, 8], [9]]))


def test_hooks_may_use_the_trainer_s_loader_on_one_rank():
    class Peeks(Toy):
        def configure_optimizers(self):
            self.estimate = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

        def on_train_batch_end(self, *_):
            if self.global_rank == 1:
                data = self.trainer.train_dataloader
                self.peeked = (type(data), len(data), data.batch_size, next(iter(data)).tolist())

    def train():
        model = Peeks()
        return fitted(model, loader()), model.estimate, getattr(model, "peeked", None)

    first, second = run_ranks(train)
    assert second[1:] == (3, (DataLoader, 3, 2, [2, 3]))
    assert_all_equal([first[0], second[0]], plain(Toy(), loader(11, 4)))


class TwoSources(Toy):
    def training_step(self, batch, index):
        parts = [part for part in batch.values() if part is not None]
        self.seen += [part.tolist() for part in parts if not stands_in(self)]
        return sum(self.loss(part) * (1 + number) for number, part in enumerate(parts))


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_combined_loaders(mode):
    def train(strategy, size):
        def make():
            return CombinedLoader({"a": loader(17, 2 * size, shuffle=True), "b": loader(5, size, shuffle=True)}, mode)

        return seen_and_weights(make, strategy, TwoSources)

    results, (expected, seen) = run_ranks(lambda: train(None, 1)), train("auto", 2)
    assert flat(batch for result in results for batch in result[1]) == flat(seen)
    assert_all_equal([result[0] for result in results], expected)


def test_streams_of_different_lengths():
    def train():
        with notices() as texts:
            data = DataLoader(Stream([3, 0, 7]), batch_size=2)
            return fitted(Toy(), data, {"transport": "distributed"}, max_epochs=2, accumulate_grad_batches=2), texts

    results = run_ranks(train, 3)
    expected = plain(Toy(), [[0, 1, 3, 4], [2, 5, 6], [7, 8], [9]] * 2, accumulate=2)
    assert_all_equal([result[0] for result in results], expected)
    assert results[0][1] == []


class Unsharded(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(11))


@pytest.mark.parametrize("split", [False, True])
def test_shard_iterables_deals_out_rank_0_s_stream(split):
    def train(strategy, size):
        return seen_and_weights(lambda: DataLoader(Unsharded(), batch_size=size), strategy)[0]

    strategy = {"shard_iterables": True, "split_batches": split}
    assert_all_equal(run_ranks(lambda: train(strategy, 6 if split else 2), 3), train("auto", 6))


def test_a_stream_whose_batches_cannot_be_split_is_refused():
    class Opaque:
        def __init__(self, samples):
            self.ids = torch.stack(samples)

    class Model(Toy):
        def training_step(self, batch, index):
            return self.loss(batch.ids)

    def train():
        data = DataLoader(Unsharded(), batch_size=4, collate_fn=Opaque)
        fitted(Model(), data, {"shard_iterables": True, "split_batches": True})

    assert all("cannot split a stream's batch of type Opaque" in outcome.error for outcome in try_ranks(train))


def test_a_stream_that_all_ranks_receive_is_reported_even_if_augmented():
    class Augmented(IterableDataset):
        def __iter__(self):
            return ((index, torch.rand(2)) for index in range(8))

    class Model(Toy):
        def training_step(self, batch, index):
            return self.loss(batch[0])

    def train():
        with notices() as texts:
            fitted(Model(), DataLoader(Augmented(), batch_size=2), max_epochs=2)
        return texts

    assert ["shard_iterables=True" in text for text in run_ranks(train)[0]] == [True]


def test_a_loader_that_yields_none_on_one_rank():
    def collate(samples):
        return None if 2 in samples else torch.stack(samples)

    assert_all_equal(
        run_ranks(lambda: fitted(Toy(), loader(8, 2, collate_fn=collate))), plain(Toy(), [[0, 1], range(4, 8)])
    )


def test_a_step_that_fetches_for_itself():
    class Fetches(Toy):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    assert_all_equal(run_ranks(lambda: fitted(Fetches(), loader(9))), plain(Toy(), loader(9, 4)))


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_noise_differs_by_rank_and_epoch_and_repeats_from_a_seed(options):
    class Model(Toy):
        def training_step(self, batch, index):
            self.seen += [*batch[1].flatten().tolist(), torch.rand(()).item()]
            return self.loss(batch[0])

    def train():
        draws = []
        for _ in range(2):
            L.seed_everything(7, workers=True)
            model = Model()
            fitted(model, DataLoader(Noisy(), batch_size=2, generator=seeded(0), **options), max_epochs=2)
            draws.append(model.seen)
        assert draws[0] == draws[1]
        return draws[0], torch.rand(()).item()

    first, second = run_ranks(train)
    assert len({*first[0], *second[0]}) == 2 * len(first[0])
    assert first[1] == second[1], "ranks that were seeded alike draw alike again after the fit"


def test_an_unseeded_split_in_setup_agrees():
    class Data(L.LightningDataModule):
        def prepare_data(self):
            torch.rand(5)

        def setup(self, stage):
            self.part = random_split(torch.arange(40), [30, 10])[0]

        def train_dataloader(self):
            self.part = random_split(self.part, [20, 10])[0]
            return DataLoader(self.part, batch_size=5)

    def train():
        data = Data()
        trainer().fit(Toy(), datamodule=data)
        return [int(index) for index in data.part]

    first, second = run_ranks(train)
    assert first == second


class IgnoresItsSampler(DataLoader):
    def __iter__(self):
        return iter(self.dataset.split(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(random_split(torch.arange(40), [30, 10], seeded(rank()))[0]), "Seed the split"),
        (lambda: loader(5 + rank()), "5 samples on rank 0 and 6 on rank 1"),
        (lambda: IgnoresItsSampler(torch.arange(8), batch_size=2), "does not take its indices"),
    ],
)
def test_data_that_cannot_be_dealt_out_is_refused(make, message):
    assert all(message in outcome.error for outcome in try_ranks(lambda: fitted(Toy(), make())))


def test_the_user_s_loaders_are_left_as_they_were():
    def train():
        data, model = loader(), TwoSources()
        combined = CombinedLoader({"a": data})
        run = trainer()
        run.fit(model, combined)
        assert combined.flattened == [data]
        assert run.train_dataloader == {"a": data}
        assert (type(data.batch_sampler), type(data.sampler)) == (BatchSampler, SequentialSampler)
        return weights(model)

    assert_all_equal(run_ranks(train), plain(Toy(), loader(11, 4)))
