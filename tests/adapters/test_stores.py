"""Checkpoints and rescues on mounted object stores and at fsspec URLs, and what a stranger's file there can do."""

import errno
import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.fabric.plugins.io import torch_io
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lockstep.adapters.checkpoints import shared_folder
from lightning_lockstep.adapters.checkpoints.damage import is_damaged, is_truncated
from lightning_lockstep.adapters.checkpoints.mapped_io import MappedCheckpointIO
from lightning_lockstep.adapters.checkpoints.rescue_folder import RescueFolder, model_digest
from lightning_lockstep.adapters.checkpoints.writing import write_whole
from lightning_lockstep.errors import ConfigurationError
from tests.adapters.test_rescue import Mortal, fit
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, loader, plain


class Bucket(fsspec.AbstractFileSystem):
    """An object store that processes share. It can only list, get, put and delete whole objects, and has no folders."""

    protocol = "bucket"
    root_marker = "/"

    def ls(self, path, detail=True, **_):
        path = Path(self._strip_protocol(path))
        if not (objects := [path] if path.is_file() else list(path.glob("*"))):
            raise FileNotFoundError(path)
        return [{"name": str(file), "type": "file", "size": 0} if detail else str(file) for file in objects]

    def _open(self, path, mode="rb", **_):
        return io.BytesIO(Path(path).read_bytes())

    def pipe_file(self, path, value, **_):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(value)

    def rm_file(self, path):
        os.unlink(self._strip_protocol(path))


class Failing(MemoryFileSystem):
    """Each file's reads time out from the second on, and writes are denied."""

    protocol = "failing"

    def _open(self, path, mode="rb", **options):
        if mode != "rb":
            raise PermissionError("access denied")
        return SlowFile(archive())


class SlowFile(io.BytesIO):
    reads = 0

    def read(self, size=-1):
        self.reads += 1
        if self.reads > 1:
            raise TimeoutError("the store did not answer")
        return super().read(size)


class Intruder:
    def __reduce__(self):
        return os.mkdir, ("intruded",)


def archive():
    torch.save({"weights": torch.ones(1000)}, content := io.BytesIO())
    return content.getvalue()


def register():
    for kind in (Bucket, Failing):
        fsspec.register_implementation(kind.protocol, kind, clobber=True)


def mount(folder, patch=setattr):
    """Take renames and links away from `folder`."""

    def refuse(original, source, target, **options):
        if str(target).startswith(str(folder)):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return original(source, target, **options)

    for name in ("rename", "replace", "link"):
        patch(os, name, partial(refuse, getattr(os, name)))
    return str(folder)


def bucket(folder):
    register()
    return f"bucket://{folder}"


@pytest.mark.parametrize("reach", [mount, bucket])
def test_a_store_takes_checkpoints_and_one_survivors_rescue(tmp_path, reach):
    def work(model, name=None):
        saver = ModelCheckpoint(reach(tmp_path / "saved"), "{step}", every_n_train_steps=2, save_top_k=-1)
        path = name and f"{saver.dirpath}/{name}"
        return fit(reach(tmp_path / "rescue"), model, path, callbacks=[saver], enable_checkpointing=True)

    outcomes = try_ranks(lambda: work(Mortal(5)), 3)
    assert sum("has saved step 5" in outcome.output for outcome in outcomes) == 1
    assert sorted(os.listdir(tmp_path / "saved")) == ["step=2.ckpt", "step=4.ckpt"]
    results = run_ranks(lambda: [work(Mortal(), "step=2.ckpt") for _ in range(2)])
    assert [first_step for first_step, _ in results[0]] == [5, 2]
    for fits in zip(*results, strict=True):
        assert_all_equal([weights for _, weights in fits], plain(Toy(), loader(30, 3)))
    assert os.listdir(tmp_path / "rescue") == []


def test_memory_takes_checkpoints_and_a_rescue():
    class Raising(Mortal):
        def training_step(self, ids, index):
            if self.global_step == self.step:
                raise ZeroDivisionError
            return super().training_step(ids, index)

    def work():
        saver = ModelCheckpoint("memory://saved", "{step}", every_n_train_steps=2)
        with pytest.raises(ZeroDivisionError):
            fit("memory://rescue", Raising(5), callbacks=[saver], enable_checkpointing=True)
        return [fit("memory://rescue", Raising(), "memory://saved/step=4.ckpt", devices=1) for _ in range(2)]

    (results,) = run_ranks(work, 1)
    assert [first_step for first_step, _ in results] == [5, 4]
    assert_all_equal([weights for _, weights in results], plain(Toy(), loader(30, 3)))


def test_on_a_mount_a_checkpoint_that_cannot_be_pickled_leaves_the_previous_one(tmp_path, monkeypatch):
    mount(tmp_path, monkeypatch.setattr)
    for step in (1, 2):
        write_whole({"step": step}, tmp_path / "x.ckpt")
    with pytest.raises(TypeError, match="generator"):
        write_whole({"step": (step for step in [3])}, tmp_path / "x.ckpt")
    assert os.listdir(tmp_path) == ["x.ckpt"]
    assert torch.load(tmp_path / "x.ckpt") == {"step": 2}


def test_a_stores_own_error_is_raised_and_is_no_damage():
    register()
    assert not is_damaged("failing://x.ckpt")
    with pytest.raises(TimeoutError):
        is_truncated("failing://x.ckpt")
    with pytest.raises(PermissionError):
        write_whole({}, "failing://x.ckpt")
    with pytest.raises(ConfigurationError, match="nowhere://rescue cannot be used"):
        RescueFolder("nowhere://rescue", "model")


def test_only_a_files_own_bytes_show_damage(tmp_path):
    file, whole = tmp_path / "[x].ckpt", archive()
    flipped = whole[:2000] + b"?" + whole[2001:]
    for content, is_bad, is_cut in ((whole, False, False), (flipped, True, False), (whole[:-1], True, True)):
        file.write_bytes(content)
        assert (is_damaged(str(file)), is_truncated(str(file))) == (is_bad, is_cut)
    torch.save({}, file, _use_new_zipfile_serialization=False)
    assert (is_damaged(str(file)), is_truncated(str(file))) == (False, False)


def test_of_many_survivors_one_writes_however_long_it_takes(tmp_path, monkeypatch):
    def write(path):
        time.sleep(1.5)
        write_whole({}, path)

    monkeypatch.setattr(shared_folder, "_RENEW_S", 0.05)
    monkeypatch.setattr(shared_folder, "_DEAD_AFTER_S", 1)
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda _: RescueFolder(bucket(tmp_path), "model").add(3, write), range(8)))
    assert paths.count(None) == 7
    assert os.listdir(tmp_path) == ["rescue-model-step=3.ckpt"]


def test_a_survivor_that_is_killed_as_it_writes_costs_only_its_own_step(tmp_path, monkeypatch):
    def die_midway(path):
        Path(path).write_bytes(archive()[:100])
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(shared_folder, "_DEAD_AFTER_S", 0.2)
    folder = RescueFolder(str(tmp_path), "model")
    folder.add(2, partial(write_whole, {}))
    try_ranks(lambda: RescueFolder(str(tmp_path), "model").add(5, die_midway), 1)
    assert folder.latest().step == 2
    folder.add(4, partial(write_whole, {}))
    assert os.listdir(tmp_path) == ["rescue-model-step=4.ckpt"]


def test_a_file_runs_no_code_unless_the_user_allows_it(tmp_path):
    def work():
        torch_io.pl_load = lambda path, **_: torch.load(path, weights_only=False)  # as in Lightning 2.5
        path = RescueFolder(str(tmp_path), model_digest(Mortal())).add(3, partial(write_whole, {"x": Intruder()}))
        with pytest.raises(ConfigurationError, match="could run code"):
            fit(tmp_path, Mortal())
        for name in (path, f"file://{path}"):
            with pytest.raises(Exception, match="Weights only load failed"):
                MappedCheckpointIO().load_checkpoint(name)
        has_run_unasked = os.path.exists("intruded")
        MappedCheckpointIO().load_checkpoint(path, weights_only=False)
        return has_run_unasked, os.path.exists("intruded")

    assert run_ranks(work, 1) == [(False, True)]
