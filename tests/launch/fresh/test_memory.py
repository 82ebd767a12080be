import gc
import os
import sys
import threading
from dataclasses import astuple
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.launch.fresh import memory
from lightning_lockstep.launch.fresh.mapped_files import MappedFiles

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def _mapped_file(address):
    for region in psutil.Process().memory_maps(grouped=False):
        start, end = (int(bound, 16) for bound in region.addr.split("-"))
        if start <= address < end:
            return region.path


@pytest.mark.parametrize("size", [12, 120_000])
def test_views_and_ties_survive_and_edits_stay_private(in_rank, size):
    whole, array = torch.arange(float(size)), np.arange(size).reshape(4, -1)
    view, backwards = whole[3::2], array.T[::-1]
    first, second = nn.Linear(size, 1), nn.Linear(size, 1)
    second.weight = first.weight

    def edit():
        whole.add_(1)
        array[0, -1] = -7
        nn.init.zeros_(first.weight)
        return view[0].item(), backwards[0, 0], second.weight.abs().sum().item(), second.weight.requires_grad

    assert in_rank(edit) == (4.0, -7, 0.0, True)
    assert (whole[3], array[0, -1]) == (3, size // 4 - 1)
    assert first.weight.abs().sum() > 0


def test_unusual_tensors_arrays_and_modules_arrive_whole(in_rank):
    tensors = [torch.randn(70_000).bfloat16(), torch.empty(0, 3), torch.eye(3).to_sparse(), torch.rand(9) > 0.5]
    arrays = [
        np.array([{"a": 1}, None]),
        np.asfortranarray(np.random.rand(300, 200)),
        np.lib.stride_tricks.sliding_window_view(np.arange(50_000), 5),
        np.frombuffer(os.urandom(100_000), np.uint8)[7:],
        np.zeros(20_000, [("a", "i4"), ("b", "f8")])["b"],
        np.broadcast_to(np.float32(3), (400, 400)),
    ]
    normed, x = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), torch.randn(3)
    got_tensors, got_arrays, output = in_rank(lambda: (tensors, arrays, normed(x).detach()))
    torch.testing.assert_close(got_tensors, tensors, rtol=0, atol=0)
    for got, sent in zip(got_arrays, arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
    assert torch.equal(output, normed(x))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="it knows the copy by its memfd's name")
@pytest.mark.parametrize("make", [torch.ones, lambda n: torch.from_numpy(np.ones(n, "f4")), lambda n: np.ones(n, "f4")])
def test_ranks_map_a_copy_of_a_large_buffer_and_the_callers_memory_is_left_alone(in_rank, make):
    def memory_files():
        return sum("memfd:lockstep" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())

    def middle(data):
        return torch.as_tensor(data)[5_000_000:].data_ptr()

    in_rank(int)
    gc.collect()
    before = memory_files()
    data = make(10_000_000)

    def look(data=data):
        return [float(data[i]) for i in (0, 5_000_000, -1)], _mapped_file(middle(data))

    values, file = in_rank(look)
    assert values == [1, 1, 1]
    assert "memfd:lockstep" in file
    assert "memfd" not in _mapped_file(middle(data))
    # The next call must see an edit.
    for index, expected in [(0, [2, 1, 1]), (5_000_000, [2, 2, 1]), (-1, [2, 2, 2])]:
        data[index] = 2
        assert in_rank(look)[0] == expected
    assert float(data.sum()) == 10_000_003
    assert memory_files() == before


@on_linux
def test_memory_maps_are_opened_again_and_keep_their_mode(in_rank, tmp_path):
    paths = [tmp_path / f"{name}.npy" for name in ("read", "write", "copy")]
    for path in paths:
        np.save(path, np.arange(100_000))
    read, write, copy = (np.load(path, mmap_mode=mode) for path, mode in zip(paths, ("r", "r+", "c"), strict=True))
    copy[5] = -1
    read = read[10:]
    torch.save(torch.arange(100_000), tmp_path / "saved.pt")
    saved = torch.load(tmp_path / "saved.pt", mmap=True)

    def look():
        write[0] = 99
        files = _mapped_file(read.ctypes.data), _mapped_file(saved.data_ptr())
        return files, type(read), read.flags.writeable, read[0], copy[5], saved[-1].item()

    assert in_rank(look) == ((str(paths[0]), str(tmp_path / "saved.pt")), np.memmap, False, 10, -1, 99_999)
    assert write[0] == 99


def _add(blocks, array):
    return blocks.add(array, array.ctypes.data, array.nbytes)


@on_linux
def test_a_buffer_that_another_thread_fills_loses_no_write():
    data, done, writes = np.zeros(1 << 23), threading.Event(), []

    def fill():
        while not done.is_set():
            data[len(writes) * 1_000_003 % len(data)] += 1
            writes.append(None)

    (thread := threading.Thread(target=fill)).start()
    try:
        with memory.BlockWriter() as blocks:
            _add(blocks, data)
    finally:
        done.set()
        thread.join()
    assert data.sum() == len(writes)
    assert "memfd" not in _mapped_file(data[1 << 22 :].ctypes.data)


@on_linux
def test_a_map_that_was_closed_is_not_taken_for_the_data_in_its_place(tmp_path):
    np.save(path := tmp_path / "old.npy", np.ones(100_000))
    old, space = np.load(path, mmap_mode="r"), MappedFiles()
    place = old.ctypes.data, old.nbytes
    assert space.find(*place).path == str(path)
    del old
    assert space.find(*place) is None


@on_linux
def test_a_map_of_a_file_that_was_replaced_is_copied(in_rank, tmp_path):
    np.save(path := tmp_path / "data.npy", np.ones(100_000))
    data = np.load(path, mmap_mode="r")
    path.unlink()
    np.save(path, np.zeros(100_000))
    assert in_rank(lambda: float(data.sum())) == 100_000


@on_linux
def test_a_file_that_is_replaced_before_a_rank_opens_it_is_refused(tmp_path):
    np.save(path := tmp_path / "data.npy", np.ones(100_000))
    with memory.BlockWriter() as blocks:
        block = _add(blocks, np.load(path, mmap_mode="r+"))
        path.unlink()
        np.save(path, np.zeros(100_000))
        with pytest.raises(LockstepError, match=r"data\.npy was replaced"):
            memory.BlockReader(blocks.descriptors).map(*astuple(block))
