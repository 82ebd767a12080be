"""Large tensors: as maps of files, in checkpoints, and on their way between processes."""

import socket
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.testing import assert_close

from lightning_lockstep.bridge.mapped_io import MappedCheckpointIO
from lightning_lockstep.remote import bulk, mapped, stream, wire
from tests.ranks import run_ranks
from tests.remote.test_wire import meet

ROWS = 3 * mapped.LARGE_BYTES // 28 + 1


def table(dtype=torch.float32):
    return torch.randn(ROWS, 7, generator=torch.Generator().manual_seed(0)).to(dtype)


def in_a_file(tensor):
    return mapped.from_pieces([mapped.bytes_of(tensor)], tensor.shape, tensor.dtype)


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
        _store, meeting = meet(1)
        wire.join(meeting, dist.get_rank())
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
        _store, meeting = meet(1)
        wire.join(meeting, dist.get_rank())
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
