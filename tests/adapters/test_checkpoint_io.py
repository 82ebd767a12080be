import os
import resource
import signal
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_lockstep.adapters.checkpoints import writing
from lightning_lockstep.adapters.checkpoints.writing import save_whole, write_whole
from tests.ranks import try_ranks


def strategy(writer, rank=0):
    return SimpleNamespace(checkpoint_io=writer, is_global_zero=rank == 0)


def assert_only_the_old_checkpoint(folder):
    assert [path.name for path in folder.iterdir()] == ["x.ckpt"]
    assert torch.load(folder / "x.ckpt") == {"step": 1}


@pytest.mark.parametrize("nameless", [True, False])
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, nameless):
    def work():
        if not nameless:
            writing._open_nameless = lambda folder: None
        write_whole({"step": 1}, tmp_path / "x.ckpt")
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        write_whole({"weights": torch.ones(100_000)}, tmp_path / "x.ckpt")

    assert "The checkpoint was not saved" in try_ranks(work, 1)[0].error.splitlines()[-1]
    assert_only_the_old_checkpoint(tmp_path)


def test_a_kill_leaves_the_previous_checkpoint(tmp_path):
    def work():
        write_whole({"step": 1}, tmp_path / "x.ckpt")
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        write_whole({"step": 2}, tmp_path / "x.ckpt")

    assert try_ranks(work, 1)[0].exit_code == -signal.SIGKILL
    assert_only_the_old_checkpoint(tmp_path)


def test_rank_zero_alone_writes_also_in_the_background(tmp_path):
    writer = AsyncCheckpointIO(TorchCheckpointIO())
    save_whole(strategy(writer), {"step": 1}, str(tmp_path / "new" / "x.ckpt"))
    save_whole(strategy(writer, rank=1), {"step": 1}, tmp_path / "new" / "y.ckpt")
    writer.teardown()
    assert isinstance(writer.checkpoint_io, writing.WholeCheckpointIO)
    assert_only_the_old_checkpoint(tmp_path / "new")


def test_other_writers_and_file_systems_are_used_as_they_are():
    class Mine(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.saved = (checkpoint, path, storage_options)

    save_whole(strategy(mine := Mine()), {"step": 1}, "x.ckpt", {"tier": "cold"})
    assert mine.saved == ({"step": 1}, "x.ckpt", {"tier": "cold"})
    save_whole(strategy(stock := TorchCheckpointIO()), {"step": 1}, "memory://runs/x.ckpt")
    assert stock.load_checkpoint("memory://runs/x.ckpt") == {"step": 1}
