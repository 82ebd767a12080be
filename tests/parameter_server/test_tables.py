"""Large tensors: as maps of files, in checkpoints, and on their way between processes."""

import resource
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.testing import assert_close

from lightning_lockstep.errors import LockstepWarning
from lightning_lockstep.parameter_server import bulk, mapped, wire
from tests.parameter_server.models import Rnn, alone, loader, served
from tests.parameter_server.test_wire import meet
from tests.ranks import run_ranks, try_ranks

ROWS = 3 * mapped.LARGE_BYTES // 28 + 1


def table(dtype=torch.float32):
    return torch.randn(ROWS, 7, generator=torch.Generator().manual_seed(0)).to(dtype)


def in_a_file(tensor):
    return mapped.from_slices([tensor.flatten()], tensor.shape, tensor.dtype, in_file=True)


def resident_bytes(address):
    """Of the file's map that holds `address`, or None if there is none."""
    for entry in psutil.Process().memory_maps(grouped=False):
        if address in range(*(int(bound, 16) for bound in entry.addr.split("-"))) and entry.path.startswith("/"):
            return entry.rss
    return None


def offer_tables():
    return bulk.offer({"half": table(torch.bfloat16), "transposed": table().T, "small": torch.ones(2)})


def test_tables_arrive_whole_and_their_owner_lets_go_of_them():
    def job():
        _store, rpc_group = meet(1)
        wire.join(rpc_group, dist.get_rank())
        if dist.get_rank() == 0:
            expected = {"half": table(torch.bfloat16), "transposed": table().T, "small": torch.ones(2)}
            for in_files in (True, False):
                assert_close(bulk.take(rpc.rpc_sync("server", offer_tables), in_files=in_files), expected)
        dist.barrier()
        assert not bulk._held
        wire.leave(together=True)
        dist.barrier()

    run_ranks(job, 2, timeout_s=60)


def test_a_table_holds_no_descriptor_and_its_map_ends_with_it():
    process = psutil.Process()
    before = process.num_fds()
    tensor = in_a_file(table())
    address = tensor.data_ptr()
    assert process.num_fds() == before
    assert resident_bytes(address) is not None
    del tensor
    assert resident_bytes(address) is None


@pytest.mark.parametrize("shape", [(), (0, 3), (ROWS, 7)])
def test_lost_weights_are_filled_whatever_their_size(shape):
    assert torch.equal(mapped.filled(shape, torch.bfloat16, 3), torch.full(shape, 3, dtype=torch.bfloat16))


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
