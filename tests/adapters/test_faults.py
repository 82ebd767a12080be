import multiprocessing
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader

from tests import toys
from tests.launch.jobs import Model, at, loader, trainer, unbroken_weights, wait_until
from tests.ranks import run_ranks, try_ranks


def exit_code(call, *args):
    with pytest.raises(SystemExit) as stop:
        call(*args)
    return stop.value.code


def terminate_with_workers(model):
    for pid in [child.pid for child in psutil.Process().children(recursive=True)]:
        os.system(f"kill -TERM {pid}")  # from another process, as a scheduler's comes
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("step", [2, 5, 6], ids=["mid-epoch", "last batch", "first batch"])
def test_sigterm_on_one_rank_saves_and_resumes_as_if_unbroken(tmp_path, step):
    def work():
        heard = []
        signal.signal(signal.SIGTERM, own_handler := lambda *_: heard.append(True))
        first = trainer(callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True, default_root_dir=tmp_path)
        code = exit_code(first.fit, Model(at(step, 1, terminate_with_workers)), loader(num_workers=1))
        assert signal.getsignal(signal.SIGTERM) is own_handler and len(heard) == first.global_rank
        trainer().fit(model := Model(), loader(), ckpt_path=tmp_path / "on_exception.ckpt")
        return code, first.global_step, model.weight.detach()

    for code, stopped_at, weight in run_ranks(work):
        assert (code, stopped_at) == (143, step + 1)
        torch.testing.assert_close(weight, unbroken_weights())


def test_spawned_workers_outlast_a_job_wide_sigterm(tmp_path):
    def in_step(model):
        if model.global_step == 1:
            (worker,) = multiprocessing.active_children()
            terminate_with_workers(model)
            worker.join(1)
            assert worker.is_alive()

    def work():
        data = loader(num_workers=1, multiprocessing_context="spawn")
        context = data.multiprocessing_context
        stopped = trainer(
            1, callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True, default_root_dir=tmp_path
        )
        code = exit_code(stopped.fit, Model(in_step), data)
        assert data.multiprocessing_context is context
        wait_until(lambda: not multiprocessing.active_children(), 10)
        return code

    assert run_ranks(work, 1, timeout_s=60) == [143]
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 2


def test_forkserver_workers_come_from_pythons_own_server_and_end_with_a_terminated_job():
    def in_step(model):
        (worker,) = multiprocessing.active_children()
        (other := multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(30,))).start()
        assert psutil.Process(worker.pid).ppid() == psutil.Process(other.pid).ppid()
        other.terminate()
        other.join(10)
        assert other.exitcode == -signal.SIGTERM
        processes.append(psutil.Process(worker.pid))
        signal.raise_signal(signal.SIGTERM)

    def work():
        with pytest.raises(SystemExit):
            trainer(1).fit(Model(at(1, 0, in_step)), loader(num_workers=1, multiprocessing_context="forkserver"))
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: processes[0].status() == psutil.STATUS_ZOMBIE, 10)

    processes = []
    run_ranks(work, 1, timeout_s=90)


@pytest.mark.parametrize("hook", ["test_step", "predict_step", "on_test_epoch_end"])
def test_sigterm_ends_evaluation_too(hook):
    def signalled(self, *args):
        if self.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)

    def work():
        model = type("Signalled", (Model,), {hook: signalled})()
        call = getattr(trainer(), "predict" if "predict" in hook else "test")
        return exit_code(lambda: (call(model, loader()), time.sleep(30)))

    assert run_ranks(work) == [143, 143]


def test_slurms_signal_saves_then_requeues_once_and_the_next_run_resumes(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" $(cd {tmp_path}; ls *.ckpt) >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)

    def work():
        rank = os.environ.pop("RANK")
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_JOB_NAME="train")
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="4711")
        os.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        signalled = Model(at(3, 1, lambda _: signal.raise_signal(signal.SIGUSR1)))
        code = exit_code(trainer(default_root_dir=tmp_path).fit, signalled, loader())
        steps = []
        model = Model(lambda model: steps.append(model.global_step))
        trainer(default_root_dir=tmp_path).fit(model, loader())
        return code, steps[0], model.weight.detach()

    for code, resumed_at, weight in run_ranks(work):
        assert (code, resumed_at) == (143, 4)
        torch.testing.assert_close(weight, unbroken_weights())
    assert (tmp_path / "calls").read_text() == "requeue 4711 hpc_ckpt_1.ckpt\n"


def test_a_process_forked_in_a_hook_can_still_be_terminated():
    def in_step(model):
        context = multiprocessing.get_context("fork")
        running = context.Event()
        (child := context.Process(target=lambda: (running.set(), time.sleep(20)))).start()
        running.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    run_ranks(lambda: trainer(1, max_steps=1).fit(Model(in_step), loader()), 1)


class Endless(torch.utils.data.Dataset):
    """Its worker never comes back from the third sample."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0 if index < 2 else 100)
        return torch.tensor(1.0)


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_busy_workers_end_with_a_killed_rank(tmp_path, context):
    def die(model):
        (tmp_path / "worker").write_text(str(multiprocessing.active_children()[0].pid))
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        data = DataLoader(Endless(), num_workers=1, multiprocessing_context=context)
        trainer(1).fit(Model(die), data)

    try_ranks(work, 1, timeout_s=60)
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int((tmp_path / "worker").read_text()))
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE, 10)


def test_a_rank_that_fails_just_before_a_sharded_update_leaves_the_step_before_to_save(tmp_path):
    class Failing(toys.Toy):
        def on_before_optimizer_step(self, optimizer):
            if (self.global_step, self.global_rank) == (2, 1):
                raise ValueError("a bad gradient")

    saving = {"callbacks": [OnExceptionCheckpoint(tmp_path)], "enable_checkpointing": True}
    try_ranks(lambda: toys.fitted(Failing(), toys.loader(), **saving))
    saved, model = torch.load(tmp_path / "on_exception.ckpt"), toys.Toy()
    model.load_state_dict(saved["state_dict"])
    assert saved["global_step"] == 2
    toys.assert_all_equal([toys.weights(model)], toys.plain(toys.Toy(), toys.loader(8, 4)))
