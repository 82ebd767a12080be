"""A position counts samples, so a run goes on with those that are left in any batches and on any number of ranks."""

import random
from itertools import chain

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from tests.adapters.test_resume_streams import RewindsAtItsEnd
from tests.moments import saving_at
from tests.ranks import run_ranks
from tests.toys import Stream, Toy, loader, notices, rank, stands_in, trainer, world_size

SAMPLES = 47


class Buckets:
    """Its batches hold other samples if their size is another."""

    def __init__(self, size):
        self.batch_size = size

    def __len__(self):
        return -(-SAMPLES // self.batch_size)

    def __iter__(self):
        batches = list(BatchSampler(sorted(range(SAMPLES), key=lambda index: index % 7), self.batch_size, False))
        return iter([batches[place] for place in torch.randperm(len(batches))])


class Unseeded:
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(SAMPLES), SAMPLES))


class Whole(IterableDataset):
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(torch.randperm(SAMPLES))


class Validated(Toy):
    validations = 0

    def validation_step(self, ids):
        self.validations += 1


def own_sampler(size):
    return loader(48, size, sampler=DistributedSampler(range(48), world_size(), rank()))


KINDS = {
    "shuffled": (lambda size: loader(SAMPLES, size, shuffle=True), {}),
    "with workers": (lambda size: loader(SAMPLES, size, shuffle=True, num_workers=1), {}),
    "balanced": (lambda size: loader(SAMPLES, size, shuffle=True), {"balance_by": lambda data: data % 9 + 1}),
    "batch sampler": (lambda size: DataLoader(torch.arange(SAMPLES), batch_sampler=Buckets(size)), {}),
    "unseeded": (lambda size: loader(SAMPLES, size, sampler=Unseeded()), {}),
    "dealt stream": (lambda size: DataLoader(Whole(), size), {"shard_iterables": True}),
}


def train(folder, data, strategy, steps, resumes=True, **options):
    """So many further steps, or the rest of the epoch. Returns this rank's samples, its notices and its validations."""
    done = torch.load(folder / "last.ckpt")["global_step"] if resumes else 0
    run = trainer(strategy, max_steps=done + steps if steps else -1, **options)
    with notices() as told:
        run.fit(model := Validated(), data, loader(3, 1), ckpt_path=folder / "last.ckpt" if resumes else None)
    run.save_checkpoint(folder / "last.ckpt")
    return list(chain.from_iterable(model.seen)), told, model.validations


def in_three_fits(folder, make_data, strategy, layouts):
    samples, told = [], []
    for number, ((ranks, size), steps) in enumerate(zip(layouts, (3, 1, None), strict=True)):
        results = run_ranks(lambda: train(folder, make_data(size), strategy, steps, number > 0), ranks)  # noqa: B023
        samples += chain.from_iterable(result[0] for result in results)
        told += results[0][1]
    assert results[0][2] > 0, "the epoch did not end with its validation"
    return sorted(samples), told


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_comes_once_as_ranks_and_batch_sizes_change(tmp_path, kind):
    layouts = [(2, 2), (3, 2), (2, 5)] if kind in ("shuffled", "batch sampler") else [(2, 2), (1, 7), (1, 7)]
    assert in_three_fits(tmp_path, *KINDS[kind], layouts) == (list(range(SAMPLES)), [])


@pytest.mark.parametrize("make_data", [own_sampler, lambda size: DataLoader(Stream([29, 19]), size)])
def test_data_that_the_user_shards_takes_another_batch_size(tmp_path, make_data):
    assert in_three_fits(tmp_path, make_data, {}, [(2, 2), (2, 5), (2, 3)]) == (list(range(48)), [])


def test_data_that_the_user_shards_says_that_it_needs_the_same_ranks(tmp_path):
    _, told = in_three_fits(tmp_path, own_sampler, {}, [(2, 2), (3, 2), (3, 2)])
    assert ["Only the same number of ranks" in text for text in told] == [True]


def test_a_window_s_gradients_outlast_a_change_of_the_batch_size(tmp_path):
    class Summing(Toy):
        """Each sample that reaches an update adds 1 to the weight."""

        def build(self):
            self.total = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, ids):
            return -self.total * len(ids) * 2 * (not stands_in(self))

        def configure_optimizers(self):
            return torch.optim.SGD([self.total], lr=1)

    def work():
        saver = saving_at("on_train_batch_end", 0, tmp_path / "saved.ckpt")
        options = {"strategy": {"unused_parameters": "ignore"}, "accumulate_grad_batches": 2}
        trainer(**options, callbacks=saver).fit(Summing(), loader(24, 4))
        trainer(**options).fit(model := Summing(), loader(24, 2), ckpt_path=tmp_path / "saved.ckpt")
        return model.total.item()

    assert run_ranks(work, 1) == [24]


def test_a_stateful_stream_that_buffers_is_read_again(tmp_path):
    class Shuffled(RewindsAtItsEnd):
        """It has the attributes by which a shuffled Hugging Face stream is known, and loses its place as one does."""

        def __init__(self):
            super().__init__(6)
            self._starting_state_dict = None
            self._ex_iterable = type("Mapped", (), {"ex_iterable": type("Buffered", (), {"buffer_size": 2})})

        def state_dict(self):
            return {**super().state_dict(), "at": self.at + 2}

    def work():
        return [train(tmp_path, Shuffled(), {}, steps, steps is None)[0][::2] for steps in (2, None)]

    assert run_ranks(work, 1) == [[[1, 2], [3, 4, 5, 6]]]
