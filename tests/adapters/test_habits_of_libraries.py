"""What the libraries of tests/libraries do, without the libraries."""

import sys
import threading

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_lockstep.launch import situation
from tests.ranks import run_ranks
from tests.toys import Toy, loader, notices, rank, trainer


class Predicts(Toy):
    def predict_step(self, ids, index, dataloader_idx=0):
        return ids


def test_loaders_that_nobody_sharded_are_predicted_once():
    def work():
        same, last_differs = loader(5), DataLoader(torch.tensor([0, 1, 2, 3, 4 + rank()]), batch_size=2)
        one_is_longer = loader(3 if rank() == 1 else 2)
        returned = trainer(use_distributed_sampler=False).predict(Predicts(), [same, last_differs, one_is_longer])
        return [torch.cat(batches).tolist() for batches in returned]

    expected = [[0, 1, 2, 3, 4], [0, 1] * 3 + [2, 3] * 3 + [4, 5, 6], [0, 1] * 3 + [2]]
    assert run_ranks(work, 3) == [expected] * 3


def test_batches_that_cannot_be_compared_are_all_predicted():
    class Model(Toy):
        def predict_step(self, batch):
            return batch["ids"]

    def work():
        data = loader(2, collate_fn=lambda ids: {"ids": torch.stack(ids), "lock": threading.Lock()})
        return torch.cat(trainer(use_distributed_sampler=False).predict(Model(), data)).tolist()

    assert run_ranks(work) == [[0, 1, 0, 1]] * 2


def test_only_a_librarys_distributed_sampler_is_mentioned():
    def told(module):
        kind, data = type("Sharder", (DistributedSampler,), {"__module__": module}), torch.arange(11)
        with notices() as texts:
            trainer().fit(Toy(), DataLoader(data, batch_size=2, sampler=kind(data, 2, rank())))
        return texts

    (text,), own, torchs = run_ranks(lambda: [told(module) for module in ("psutil", __name__, "torch.utils.data")])[0]
    assert text.startswith("psutil's Sharder shards the data by itself") and "as a string" in text
    assert own == torchs == []


def test_a_stream_that_comes_in_another_order_after_a_resume_is_mentioned(tmp_path):
    class Rolled(IterableDataset):
        def __init__(self, shift):
            self.shift = shift

        def __iter__(self):
            return iter(torch.arange(11).roll(self.shift) + 11 * rank())

    def told(shift):
        with notices() as texts:
            trainer().fit(Toy(), DataLoader(Rolled(shift), batch_size=2), ckpt_path=tmp_path / "step=4.ckpt")
        return texts

    def work():
        saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
        trainer(enable_checkpointing=True, callbacks=saving).fit(Toy(), DataLoader(Rolled(0), batch_size=2))
        return told(0), told(3)

    same_order, (text,) = run_ranks(work)[0]
    assert same_order == [] and text.startswith("The stream began this epoch with another batch")


@pytest.mark.parametrize(("caller", "expected"), [("optuna.study", False), ("my_package", True)])
def test_a_script_is_not_run_again_from_within_a_search(monkeypatch, caller, expected):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", __file__, raising=False)
    monkeypatch.setattr(situation.threading, "current_thread", threading.main_thread)
    monkeypatch.setattr(situation, "_HOST_PROGRAMS", situation._HOST_PROGRAMS - {"_pytest"})
    assert eval("is_plain_script()", {"__package__": caller, "is_plain_script": situation.is_plain_script}) is expected
