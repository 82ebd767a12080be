"""Large tensors: as maps of files, in checkpoints, and on their way between processes."""

import resource
import signal
import socket
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.testing import assert_close

from lightning_lockstep.adapters.checkpoints.mapped_io import MappedCheckpointIO
from lightning_lockstep.errors import LockstepWarning
from lightning_lockstep.parameter_server import bulk, mapped, stream, wire
from tests.parameter_server.models import Rnn, alone, loader, served
from tests.parameter_server.test_wire import meet
from tests.ranks import run_ranks, try_ranks

ROWS = 3 * mapped.LARGE_BYTES // 28 + 1


def table(dtype=torch.float32):
    return torch.randn(ROWS, 7, generator=torch.Generator().manual_seed(0)).to(dtype)


def in_a_file(tensor):
    return mapped.from_pieces([mapped.bytes_of(tensor)], tensor.shape, tensor.dtype, in_file=True)


def resident_bytes(address):
    """Of the file's map that holds `address`, or None if there is none."""
    for entry in psutil.Process().memory_maps(grouped=False):
        if address in range(*(int(bound, 16) for bound in entry.addr.split("-"))) and entry.path.startswith("/"):
            return entry.rss
    return None


@pytest.mark.parametrize("make", [torch.clone, in_a_file])
def test_reading_in_pieces_keeps_every_value_and_every_edit(make):
    expected, tensor = table(), make(table())
    for edited in (expected, tensor):
        edited[[0, ROWS // 2]] = 5
    assert b"".join(map(bytes, mapped.pieces(mapped.bytes_of(tensor)))) == expected.numpy().tobytes()
    assert torch.equal(tensor, expected)


def test_a_checkpoint_written_in_pieces_is_a_sound_archive(tmp_path):
    saved = {"table": in_a_file(table()), "small": torch.arange(3), "empty": torch.empty(0), "step": 3}
    MappedCheckpointIO().save_checkpoint(saved, tmp_path / "x.ckpt")
    torch.save(saved, tmp_path / "plain.ckpt")
    assert_close(torch.load(tmp_path / "x.ckpt"), saved)
    assert_close(MappedCheckpointIO().load_checkpoint(tmp_path / "x.ckpt"), saved)
    with zipfile.ZipFile(tmp_path / "x.ckpt") as ours, zipfile.ZipFile(tmp_path / "plain.ckpt") as plain:
        assert ours.testzip() is None
        assert plain.testzip() is None  # so torch's checksums are on again
        record = max(ours.infolist(), key=lambda record: record.file_size)
    descriptor = b"PK\x07\x08" + record.CRC.to_bytes(4, "little")
    assert descriptor in (tmp_path / "x.ckpt").read_bytes()


def offer_tables():
    return bulk.offer({"half": table(torch.bfloat16), "transposed": table().T, "small": torch.ones(2)})


def hang_up_midway():
    def some(memory):
        yield memory[: mapped.PIECE_BYTES + 5]

    mapped.pieces = some


def test_tables_arrive_whole_or_not_at_all():
    def job():
        _store, rpc_group = meet(1)
        wire.join(rpc_group, dist.get_rank())
        if dist.get_rank() == 0:
            expected = {"half": table(torch.bfloat16), "transposed": table().T, "small": torch.ones(2)}
            for in_files in (True, False):
                assert_close(bulk.take(rpc.rpc_sync("server", offer_tables), in_files=in_files), expected)
            rpc.rpc_sync("server", hang_up_midway)
            with pytest.raises(stream.BrokenStream, match="'server' hung up within a table"):
                bulk.take(rpc.rpc_sync("server", offer_tables), in_files=True)
        dist.barrier()
        wire.leave(together=True)
        dist.barrier()

    run_ranks(job, 2, timeout_s=60)


def test_a_reader_that_hangs_does_not_hold_up_the_owners_shutdown():
    def job():
        _store, rpc_group = meet(1)
        wire.join(rpc_group, dist.get_rank())
        if dist.get_rank() == 0:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                ticket = rpc.rpc_sync("server", offer_tables).entries[1].content
                rpc.rpc_async("server", stream._send, (ticket, *listener.getsockname()))
                with listener.accept()[0] as connection:
                    connection.recv(1)
                    dist.barrier()
                    dist.barrier()
            wire.leave(together=False)
        else:
            dist.barrier()
            wire.leave(together=False)
            dist.barrier()
        return rpc.api._is_current_rpc_agent_set()

    assert run_ranks(job, 2, timeout_s=60) == [False, False]


def test_a_table_holds_no_descriptor_and_its_map_ends_with_it():
    process = psutil.Process()
    before = process.num_fds()
    tensor = in_a_file(table())
    address = tensor.data_ptr()
    assert process.num_fds() == before
    assert resident_bytes(address) is not None
    assert mapped._own_map_around(address) is not None
    del tensor
    assert resident_bytes(address) is None
    assert mapped._own_map_around(address) is None


def test_reading_drops_the_pages_of_our_maps_and_keeps_those_of_the_users(tmp_path):
    def resident_after_reading(tensor):
        for piece in mapped.pieces(mapped.bytes_of(tensor)):
            bytes(piece)
        return resident_bytes(tensor.data_ptr())

    path = tmp_path / "x.ckpt"
    torch.save({"state_dict": {"table": table()}}, path)
    assert resident_after_reading(in_a_file(table())) < mapped.LARGE_BYTES
    assert (
        resident_after_reading(MappedCheckpointIO().load_checkpoint(path)["state_dict"]["table"]) < mapped.LARGE_BYTES
    )
    assert resident_after_reading(torch.load(path, mmap=True)["state_dict"]["table"]) >= table().nbytes


def test_without_room_for_a_file_the_weights_come_home_to_memory():
    def job():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (mapped.LARGE_BYTES, mapped.LARGE_BYTES))
        model, expected = Rnn(words=ROWS), Rnn(words=ROWS)
        with pytest.warns(LockstepWarning, match="Set TMPDIR"):
            served(max_steps=2).fit(model, loader())
        alone(max_steps=2).fit(expected, loader())
        assert_close(model.state_dict(), expected.state_dict())

    assert try_ranks(job, 2, timeout_s=60)[0].error is None


def test_nothing_stays_a_map_of_the_checkpoint_that_was_resumed():
    class Keeping(Rnn):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = torch.ones(3)

        def on_load_checkpoint(self, checkpoint):
            self.mine = checkpoint["mine"]

    def job():
        first, second, model = served(max_epochs=1), served(), Keeping()
        first.fit(Keeping(), loader())
        first.save_checkpoint("x.ckpt")
        second.fit(model, loader(), ckpt_path="x.ckpt")
        Path("x.ckpt").write_bytes(b"")
        state = second.optimizers[0].state.values()
        return model.mine.sum().item(), all(entry["exp_avg"].isfinite().all() for entry in state)

    assert try_ranks(job, 2, timeout_s=60)[0].value == (3, True)
