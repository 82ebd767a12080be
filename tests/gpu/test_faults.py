"""Faults on GPUs end in seconds, with their cause, and leave no checkpoint that belongs to no step."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.gpu import simulator
from tests.gpu.conftest import only_simulated
from tests.gpu.models import Logged, state_of
from tests.toys import ONE_PARAMETER_A_BUCKET, loader, plain, rank

# A stop that only these could bring about counts as a hang.
STRATEGY = {**ONE_PARAMETER_A_BUCKET, "timeout": timedelta(minutes=10)}
HANG_S = 60
STEP = 3


class Faulty(Logged):
    """`faults` are called, under the names of their places, on rank `victim` in step STEP."""

    def __init__(self, folder, victim, **faults):
        super().__init__()
        self.folder, self.victim, self.faults = folder, victim, faults

    def strike(self, place, index, *arguments):
        if place in self.faults and (index, rank()) == (STEP, self.victim):
            (self.folder / "fault").touch()
            return self.faults[place](*arguments)
        return None

    def training_step(self, ids, index):
        hidden = self.hidden(ids)
        hidden.register_hook(lambda _: self.strike("backward", index))
        loss = (self.head(hidden).squeeze(1) - (ids % 5) / 4).square().mean()
        changed = self.strike("step", index, loss)
        self.strike("next_step", index - 1)
        return loss if changed is None else changed

    def on_train_batch_end(self, outputs, ids, index):
        self.strike("end", index)

    def validation_step(self, ids, index):
        self.strike("validation", index, ids)


@pytest.fixture
def fail(hardware, tmp_path, record_property):
    """Fits with a fault, and returns all that rank 0 said."""

    def fail(victim, before=lambda: None, **faults):
        def work():
            before()
            trainer = hardware.trainer(STRATEGY, callbacks=[OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True)
            data = loader(12 * hardware.size)
            trainer.fit(Faulty(tmp_path, victim, **faults), data, data)

        outcomes = hardware.attempt(work, timeout_s=HANG_S)
        record_property("stop_s", time.time() - (tmp_path / "fault").stat().st_mtime)
        assert all(outcome.exit_code for outcome in outcomes)
        return f"{outcomes[0].output}\n{outcomes[0].error}"

    return fail


def saved_step(hardware, folder):
    """The step that the checkpoint holds, or None if there is none. Its weights must be that step's."""
    if not (path := folder / "on_exception.ckpt").exists():
        return None
    checkpoint, model = torch.load(path, "cpu"), Logged()
    model.load_state_dict(checkpoint["state_dict"])
    batches = torch.arange(12 * hardware.size).split(2 * hardware.size)[: checkpoint["global_step"]]
    torch.testing.assert_close(state_of(model), plain(Logged(), batches), rtol=0, atol=1e-9)
    return checkpoint["global_step"]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_in_backward(hardware, fail, tmp_path):
    def start_a_second_communicator(module):
        if (group := dist.new_group()) and hardware.is_simulated and rank() == 0:  # its kernel spins from now on
            dist.all_reduce(torch.ones(1, device=module.device), group=group, async_op=True)

    def before():
        Faulty.on_train_start = start_a_second_communicator

    said = fail(1, before, backward=lambda: (hardware.synchronize(), die()))
    assert "RankFailedError: Rank 1" in said and "died without raising" in said
    assert saved_step(hardware, tmp_path) == STEP


@only_simulated
def test_an_abort_that_never_returns_does_not_hold_back_the_exit(hardware, fail, tmp_path):
    def with_a_hung_driver():
        simulator.nccl.Communicator.abort_never_returns = True

    assert "died without raising" in fail(1, with_a_hung_driver, step=lambda loss: hardware.keep_busy(30), end=die)
    assert saved_step(hardware, tmp_path) is None


def test_an_update_behind_a_sum_that_never_ends_is_not_saved(hardware, fail, tmp_path):
    said = fail(1, step=lambda loss: hardware.keep_busy(30), end=die)
    assert "was not written" in said and "died without raising" in said
    assert saved_step(hardware, tmp_path) is None


def test_weights_that_a_nan_has_reached_are_not_saved(hardware, fail, tmp_path):
    def complain():
        raise ValueError("the loss is NaN")

    said = fail(0, step=lambda loss: loss * torch.nan, next_step=complain)
    assert "was not written" in said and "the loss is NaN" in said
    assert saved_step(hardware, tmp_path) is None


def stray(tensor):
    dist.all_reduce(tensor.detach().clone())


def stray_and_read(tensor):
    dist.all_reduce(copy := tensor.detach().sum())
    copy.item()


@pytest.mark.parametrize(
    ("place", "call"),
    [("step", stray), ("step", stray_and_read), ("validation", stray_and_read)],
    ids=["", "read", "eval"],
)
def test_an_all_reduce_on_one_rank_is_named(hardware, fail, tmp_path, place, call):
    said = fail(0, **{place: call})
    line = call.__code__.co_firstlineno + 1
    assert "parted ways" in said and "all_reduce" in said and f"test_faults.py:{line} in {call.__name__}" in said
    saved_step(hardware, tmp_path)


@pytest.mark.parametrize("backend", ["gloo", None], ids=["on the host", "on the device"])
def test_a_deadlock_in_backward_is_named(hardware, fail, backend):
    """The device's thread waits, and the main thread only waits for that one."""

    def in_backward():
        dist.all_reduce(total := torch.zeros(1, device="cpu" if backend else hardware.device), group=groups[0])
        total.item()

    def with_a_group():
        def on_train_start(module):
            groups.append(dist.new_group(backend=backend))
            dist.all_reduce(torch.zeros(1, device="cpu" if backend else module.device), group=groups[0])

        Faulty.on_train_start = on_train_start

    groups = []
    said = fail(0, with_a_group, backward=in_backward)
    assert "parted ways" in said and "all_reduce" in said
    assert f":{in_backward.__code__.co_firstlineno + 1} in in_backward" in said


@only_simulated
def test_a_failed_link_stops_ranks_that_all_live(hardware, fail, tmp_path):
    def cut(loss):
        hardware.synchronize()
        simulator.nccl.Communicator.has_lost_its_link = True

    assert "NCCL has failed on rank 1" in fail(1, step=cut)
    saved_step(hardware, tmp_path)


def test_keep_alives_do_not_hide_that_the_ranks_have_parted_ways(hardware, fail):
    def on_the_host():
        dist.all_reduce(torch.zeros(1), group=groups[0])

    def with_a_gloo_group():
        Faulty.on_train_start = lambda self: groups.append(dist.new_group(backend="gloo"))

    groups = []
    said = fail(0, with_a_gloo_group, end=on_the_host)
    assert "parted ways" in said and "waiting in torch.distributed.all_reduce" in said


def test_slow_ranks_are_not_taken_for_stuck(hardware):
    """Rank 1 is late out of NCCL's start, and later waits in a broadcast for rank 0's device, which is far behind."""

    class Behind(Logged):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                hardware.keep_busy(5)
            dist.broadcast(flag := torch.ones(1, device=self.device), 0)
            if self.global_rank:
                flag.item()

    def work():
        start = dist.distributed_c10d._new_process_group_helper

        def start_late(*arguments, **options):
            dist.distributed_c10d._new_process_group_helper = start
            made = start(*arguments, **options)
            time.sleep(5 * (rank() == 1))
            return made

        dist.distributed_c10d._new_process_group_helper = start_late
        (trainer := hardware.trainer(STRATEGY)).fit(Behind(), loader(4 * hardware.size))
        return trainer.global_step

    assert hardware.run(work) == [2] * hardware.size


def test_a_barrier_on_one_rank_between_calls_is_named(hardware):
    def work():
        (trainer := hardware.trainer(STRATEGY)).fit(model := Logged(), loader(8))
        if rank() == 0:
            trainer.strategy.barrier()
        trainer.validate(model, loader(8))

    assert "waiting in torch.distributed.barrier" in hardware.attempt(work, timeout_s=HANG_S)[1].error


def test_a_threads_unanswered_call_is_not_blamed_for_a_slow_main_thread(hardware):
    class Model(Logged):
        def on_train_start(self):
            self.group = dist.new_group()
            dist.barrier(self.group)

        def report(self):
            dist.all_reduce(torch.ones(1, device=self.device), group=self.group)

        def on_train_end(self):
            (thread := threading.Timer(5.5 if self.global_rank else 0, self.report)).start()
            time.sleep(0 if self.global_rank else 6)
            self.trainer.strategy.gather_objects(None)
            thread.join()

    def work():
        (trainer := hardware.trainer(STRATEGY)).fit(Model(), loader(4 * hardware.size))
        return trainer.global_step

    assert hardware.run(work) == [2] * hardware.size
