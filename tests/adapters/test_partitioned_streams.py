"""`shard_iterables=True` trains on all of a stream, or says that it cannot."""

import random
from types import SimpleNamespace

import lightning as L
import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_lockstep.data.loaders import stream_loader
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job.notices import Notices
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, fitted, notices, rank, stands_in, world_size


class Samples(IterableDataset):
    """Yields an id, a label that repeats, and noise."""

    def __init__(self, sharded=False, shuffle=lambda ids: None, noise=float):
        self.ids = list(range(25))[rank() :: world_size()] if sharded else list(range(25))
        self.shuffle, self.noise = shuffle, noise

    def __iter__(self):
        ids = self.ids.copy()
        self.shuffle(ids)
        return ((index, index % 2, self.noise()) for index in ids)


class SizedSamples(Samples):
    def __len__(self):
        return len(self.ids)


class OnRankZero(Samples):
    def __iter__(self):
        if rank():
            raise FileNotFoundError
        return super().__iter__()


class Continues(Samples):
    """Each pass goes on where the last one ended."""

    def __iter__(self):
        self.ids = [index + 25 for index in self.ids] if rank() == 0 and hasattr(self, "began") else self.ids
        self.began = True
        return super().__iter__()


class Model(Toy):
    def training_step(self, batch, index):
        self.seen += [] if stands_in(self) else batch[0].tolist()
        return self.loss(batch[0])


def unseeded(ids):
    random.SystemRandom().shuffle(ids)


def train(stream, split=False, options=None, **settings):
    with notices() as texts:
        strategy = {"shard_iterables": True, "split_batches": split}
        fitted(model := Model(), DataLoader(stream, 3, **settings), strategy, **options or {})
    return model.seen, texts


@pytest.mark.parametrize(
    "run",
    [
        lambda: train(Samples(sharded=True)),
        lambda: train(SizedSamples(sharded=True, shuffle=unseeded), split=True),
        lambda: train(Samples(sharded=True, shuffle=unseeded, noise=random.random), num_workers=1),
    ],
)
def test_a_stream_that_shards_itself_is_refused(run):
    assert all("ConfigurationError: With shard_iterables=True" in outcome.error for outcome in try_ranks(run, 3))


def split_by_node(source):
    return source


@pytest.mark.parametrize(
    "marks",
    [
        {"distributed_env": SimpleNamespace(world_size=2)},
        {"_distributed": SimpleNamespace(world_size=2)},
        {"pipeline": [DataLoader(SimpleNamespace(pipeline=[unseeded, split_by_node]))]},
    ],
)
def test_a_library_s_sharded_stream_is_refused_before_it_is_read(marks):
    agreement, stream = SimpleNamespace(exchange=lambda name, own: [own, own]), Samples()
    assert stream_loader(stream, agreement, Notices(), Rule("whole", 0, 2)) is stream
    vars(stream).update(marks)
    assert stream_loader(stream, agreement, Notices(), Rule("own", 0, 2)) is stream
    with pytest.raises(ConfigurationError, match="Leave shard_iterables out"):
        stream_loader(DataLoader(stream), agreement, Notices(), Rule("whole", 0, 2))


def test_a_whole_stream_is_dealt_out_in_silence_however_it_shuffles():
    def run():
        L.seed_everything(1, workers=True)
        return [
            train(Samples(shuffle=random.shuffle, noise=random.random)),
            train(Samples(shuffle=random.shuffle, noise=random.random), num_workers=1),
            train(Samples(shuffle=unseeded)),
            train(SizedSamples(shuffle=unseeded), split=True),
            train(OnRankZero()),
        ]

    for (first, texts), (second, _) in zip(*run_ranks(run), strict=True):
        assert (sorted(first + second), texts) == (list(range(25)), [])


def test_a_reloaded_stream_may_have_moved_on():
    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    (first, texts), (second, _) = run_ranks(lambda: train(Continues(), options=options))
    fitted(alone := Model(), DataLoader(Continues(), 6), "auto", **options)
    assert (sorted(first + second), texts) == (alone.seen, [])


def test_a_doubt_is_reported_and_the_run_goes_on():
    def run():
        altered = train(Samples(noise=random.SystemRandom().random))
        return altered, train(Samples(sharded=True), options={"limit_train_batches": 2})

    for _, texts in run_ranks(run)[0]:
        assert ["shard_iterables=True" in text for text in texts] == [True]
