"""Loaders with a state of their own, each a small likeness of a library's, go on as if the run were unbroken."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_lockstep.adapters.checkpoints.migrations import read_entry
from lightning_lockstep.data.stateful_source import StatefulSource
from tests.adapters.test_resume import SavesEverywhere
from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, notices, rank, trainer


class RewindsAtItsEnd:
    def __init__(self, length):
        self.length, self.at, self.epoch, self.is_restored = length, 0, 0, False

    def __len__(self):
        return self.length

    def __iter__(self):
        if not self.is_restored:
            self.at, self.epoch = 0, self.epoch + 1
        while self.at < self.length:
            self.at += 1
            yield torch.tensor([self.at, 10 * self.epoch + self.length])
        self.is_restored = False

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.at, self.epoch, self.is_restored = state["at"], state["epoch"], True


class LikeLitdata(RewindsAtItsEnd):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.is_restored = self.at < self.length


class LikeHuggingFace(IterableDataset):
    def __init__(self, length):
        self.length, self.at, self._starting_state_dict = length, 0, None

    def __iter__(self):
        self.at = self._starting_state_dict["at"] if self._starting_state_dict else 0
        while self.at < self.length:
            self.at += 1
            yield torch.tensor([self.at, self.length])


class LikeTorchdata:
    """It has no length, and a state from after its end means the next pass."""

    def __init__(self, length):
        self.dataset, self.is_finished = LikeHuggingFace(length), False

    def __iter__(self):
        if self.is_finished:
            self.dataset._starting_state_dict, self.is_finished = None, False
        yield from self.dataset

    def state_dict(self):
        return {"at": self.dataset.at}

    def load_state_dict(self, state):
        self.dataset._starting_state_dict, self.is_finished = state, state["at"] == self.dataset.length


def passes(source, count):
    """Reads as Lightning does, which stops at a length, and yields each batch with the place after it."""
    for _ in range(count):
        if source.is_in_restored_pass:
            source.leave_restored_pass()
        yield from rest(source.begin_pass(is_new=True))


def rest(source):
    while source._given != getattr(source._loader, "length", None) or not hasattr(source._loader, "__len__"):
        if (batch := next(source, None)) is None:
            return
        yield batch.tolist(), source.place


@pytest.mark.parametrize("kind", [RewindsAtItsEnd, LikeLitdata, LikeTorchdata])
@pytest.mark.parametrize("length", [1, 2, 4])
def test_every_place_leads_to_the_same_batches(kind, length):
    batches, places = zip(*passes(StatefulSource(kind(length)), 3), strict=True)
    for done, place in enumerate(places, start=1):
        source = StatefulSource(kind(length))
        for _ in source.go_to(place):
            if source.is_in_restored_pass:
                source.leave_restored_pass()
        later = [*rest(source), *passes(source, 2 - (done - 1) // length)]
        assert [batch for batch, _ in later] == list(batches[done:])


def seen(data, path=None, **options):
    with notices() as texts:
        trainer(max_epochs=3, **options).fit(model := Toy(), data, ckpt_path=path)
    return model.seen, texts


def test_ranks_with_streams_of_their_own_lengths_resume_from_every_point(tmp_path):
    def work():
        reloaded = {"reload_dataloaders_every_n_epochs": 1}
        for kind, options in ((RewindsAtItsEnd, {"max_steps": 8}), (LikeLitdata, {}), (LikeTorchdata, reloaded)):
            saver = SavesEverywhere(tmp_path)
            unbroken, _ = seen(kind(3 - rank()), callbacks=[saver], **options)
            for path in saver.paths[1:5]:
                epochs, batches = divmod(torch.load(path)["global_step"], 3)
                done = epochs * (3 - rank()) + min(batches, 3 - rank())
                assert seen(kind(3 - rank()), path, **options) == (unbroken[done:], []), (kind, path)

    run_ranks(work)


def test_a_resumed_pass_that_is_cut_short_is_reported(tmp_path):
    def work():
        seen(RewindsAtItsEnd(4), callbacks=[saver := SavesEverywhere(tmp_path)], limit_train_batches=3)
        return seen(RewindsAtItsEnd(4), saver.paths[1], limit_train_batches=3)[1]

    assert ["ended before its last batch" in text for text in run_ranks(work, 1)[0]] == [True]


def test_a_loader_s_state_in_format_1_becomes_a_place():
    checkpoint = torch.load(Path(__file__).parents[1] / "released" / "e7205ea" / "on_train_batch_end.ckpt")
    checkpoint["lockstep"]["ranks"][0]["bookmarks"][0]["loader"] = {"at": 2}
    (bookmark,) = read_entry(checkpoint, Toy())["ranks"][0]["bookmarks"]
    assert (bookmark["loader"], bookmark["samples"]) == ({"state": {"at": 2}, "batches": 2, "reads": [0]}, [8])


@pytest.mark.parametrize("persistent", [False, True])
def test_a_sampler_that_draws_as_it_starts_gives_one_process_s_order_with_workers(persistent):
    class LikeTorchdatas(BatchSampler):
        def __iter__(self):
            return iter(BatchSampler(torch.randperm(11, generator=self.generator).tolist(), self.batch_size, False))

    def train(batch_size, strategy=None):
        sampler = LikeTorchdatas(range(11), batch_size, False)
        sampler.generator = torch.Generator().manual_seed(0)
        data = DataLoader(range(11), batch_sampler=sampler, num_workers=1, persistent_workers=persistent)
        return fitted(Toy(), data, strategy, max_epochs=2)

    assert_all_equal(run_ranks(lambda: train(2)), run_ranks(lambda: train(4, "auto"), 1)[0])
