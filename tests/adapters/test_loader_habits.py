"""Loaders and samplers that are used in ways which work under ddp."""

import itertools
import queue
import random
import threading

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from lightning_lockstep.errors import LockstepError
from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, collectives_so_far, fitted, loader, notices, plain, rank, trainer


def in_a_thread(batches):
    ready = queue.Queue(2)

    def fill():
        for batch in batches:
            ready.put([batch])
        ready.put(None)

    threading.Thread(target=fill, daemon=True).start()
    return (batch for (batch,) in iter(ready.get, None))


class ReadsAhead(DataLoader):
    def __iter__(self):
        return in_a_thread(super().__iter__())


class AwaitsItsThread(DataLoader):
    def __iter__(self):
        batches = in_a_thread(super().__iter__())
        return itertools.chain([next(batches)], batches)


class StartsLate(DataLoader):
    def __iter__(self):
        yield from in_a_thread(super().__iter__())


class KeepsFromItsStart(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.running = self.for_ever()

    def for_ever(self):
        while True:
            yield from super().__iter__()

    def __iter__(self):
        return itertools.islice(self.running, len(self))


class KeepsFromFirstUse(KeepsFromItsStart):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.running = None

    def __iter__(self):
        self.running = self.running or self.for_ever()
        return super().__iter__()


def seeded_fit(data, strategy=None, model=None, **options):
    model = model or Toy()
    torch.manual_seed(3)
    return fitted(model, data, strategy, **{"max_epochs": 3, **options})


def test_a_loader_may_read_ahead_in_a_thread_or_keep_its_iterator():
    def train(strategy, size):
        threaded = (ReadsAhead, AwaitsItsThread, StartsLate)
        results = [seeded_fit(kind(torch.arange(11), size, shuffle=True), strategy) for kind in threaded]
        for kind in (KeepsFromItsStart, KeepsFromFirstUse):
            results.append(seeded_fit(kind(torch.arange(11), size), strategy))
        return results

    for *by_rank, expected in zip(*run_ranks(lambda: train(None, 2)), train("auto", 4), strict=True):
        assert_all_equal(by_rank, expected)


def test_a_loader_that_keeps_its_iterator_may_have_a_distributed_sampler():
    def train():
        sampler = DistributedSampler(range(12), 2, rank(), shuffle=False)
        return seeded_fit(KeepsFromItsStart(torch.arange(12), 2, sampler=sampler))

    assert_all_equal(run_ranks(train), plain(Toy(), [*loader(12, 4)] * 3))


def test_a_walk_gives_each_rank_all_steps_and_one_order():
    class Walks(Toy):
        def training_step(self, ids, index):
            if index == 0:
                self.walked = [ids.tolist() for ids in self.trainer.train_dataloader]
            return self.loss(ids)

    def walk():
        results = []
        for count, options in ((14, {}), (14, {"generator": torch.Generator().manual_seed(rank())}), (15, {})):
            with notices() as told:
                fitted(model := Walks(), loader(count, 2, shuffle=True, **options))
            results.append((model.walked, len(told)))
        return results

    for by_rank, count in zip(zip(*run_ranks(walk, 3), strict=True), (14, 14, 15), strict=True):
        walks = [batches for batches, _ in by_rank]
        assert list(map(len, walks)) == [3, 3, 3]
        ids = [each for batches in walks for batch in batches for each in batch]
        assert (set(ids), len(ids)) == (set(range(count)), 15)
        assert by_rank[0][1] == 15 - count


def test_unequal_batches_of_a_walk_name_the_fix_which_works():
    class Gathers(Toy):
        def on_train_start(self):
            for ids in self.trainer.train_dataloader:
                dist.all_gather([torch.empty_like(ids) for _ in range(2)], ids)

    def train():
        with pytest.raises(LockstepError, match='last_batch="pad"'):
            fitted(Gathers(), loader(7))

    run_ranks(train)
    assert_all_equal(run_ranks(lambda: fitted(Gathers(), loader(7), {"last_batch": "pad"})), plain(Toy(), loader(7, 4)))


class Curriculum:
    """It may draw as it goes. With a `stride` it has one rank's share."""

    level = 0

    def __init__(self, draws=False, start=0, stride=1):
        self.draws, self.places = draws, range(start, 23, stride)

    def __len__(self):
        return len(self.places)

    def __iter__(self):
        for place in self.places:
            yield 23 * self.level + (torch.randint(23, ()).item() if self.draws else place)


class Advances(Toy):
    def __init__(self, sampler):
        super().__init__()
        self.sampler, self.collectives = sampler, []

    def on_train_batch_end(self, outputs, ids, index):
        self.sampler.level = (index + torch.randint(2, ()).item()) % 3
        self.collectives.append(collectives_so_far())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["level"] = self.sampler.level

    def on_load_checkpoint(self, checkpoint):
        self.sampler.level = checkpoint["level"]


def test_a_lazy_sampler_is_read_as_late_as_in_one_process_at_no_further_collective():
    def train(strategy, size):
        results, costs = [], []
        for sampler, workers in ((Curriculum(), 0), (Curriculum(draws=True), 0), (Curriculum(), 1)):
            data = loader(69, size, sampler=sampler, num_workers=workers)
            results.append(seeded_fit(data, strategy, model := Advances(sampler), max_epochs=1 if workers else 2))
            costs.append(model.collectives[3] - model.collectives[2])
        return results, costs

    (first, costs), (second, _) = run_ranks(lambda: train({"transport": "distributed"}, 2))
    for *by_rank, expected in zip(first, second, train("auto", 4)[0], strict=True):
        assert_all_equal(by_rank, expected)
    assert costs == [3, 3, 3]


def test_lazy_samplers_for_each_rank_may_end_apart():
    def train():
        sampler = Curriculum(start=rank(), stride=2)
        return seeded_fit(loader(69, 1, sampler=sampler), None, Advances(sampler), use_distributed_sampler=False)

    sampler = Curriculum()
    assert_all_equal(run_ranks(train), seeded_fit(loader(69, 2, sampler=sampler), "auto", Advances(sampler)))


def stopped_and_resumed(make, folder):
    """The unbroken fit's batches, those after its second step when it resumes there, and the notices of that."""
    saves = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    torch.manual_seed(3)
    model, data = make()
    trainer(callbacks=[saves], enable_checkpointing=True).fit(model, data)
    resumed, data = make()
    with notices() as told:
        trainer().fit(resumed, data, ckpt_path=folder / "step=2.ckpt")
    return model.seen, resumed.seen, told


def test_a_lazy_sampler_that_draws_between_hooks_resumes_exactly(tmp_path):
    class Draws(Toy):
        def on_train_batch_start(self, ids, index):
            torch.rand(())

    def make():
        return Draws(), loader(23, sampler=Curriculum(draws=True))

    for unbroken, resumed, told in run_ranks(lambda: stopped_and_resumed(make, tmp_path)):
        assert (resumed, told) == (unbroken[2:], [])


def test_a_lazy_sampler_that_does_not_repeat_goes_on_with_the_samples_that_are_left(tmp_path):
    class Unseeded(Curriculum):
        def __iter__(self):
            yield from random.SystemRandom().sample(range(23), 23)

    first, second = run_ranks(lambda: stopped_and_resumed(lambda: (Toy(), loader(23, sampler=Unseeded())), tmp_path))
    batches = [batch for unbroken, resumed, _ in (first, second) for batch in unbroken[:2] + resumed]
    assert sorted(itertools.chain(*batches)) == list(range(23))
    assert ["gave another order" in text for text in first[2]] == [True]


def test_a_sampler_that_shards_by_its_rank_is_kept():
    def train():
        sampler = Curriculum(start=rank(), stride=2)
        sampler.rank = rank()
        return fitted(Toy(), loader(23, 2, sampler=sampler))

    assert_all_equal(run_ranks(train), plain(Toy(), loader(23, 4)))


def test_a_walk_has_one_process_s_order_also_after_a_peek_by_one_rank():
    class Walks(Toy):
        peeks = False

        def on_train_epoch_end(self):
            if self.peeks and self.global_rank == 0:
                next(iter(self.trainer.train_dataloader))
            self.walked = torch.stack(list(self.trainer.train_dataloader))

    def walk(strategy, size, peeks):
        model = Walks()
        model.peeks = peeks
        seeded_fit(loader(12, size, shuffle=True), strategy, model, max_epochs=1)
        return model.walked

    assert torch.equal(torch.cat(run_ranks(lambda: walk(None, 2, True)), dim=1), walk("auto", 4, False))
