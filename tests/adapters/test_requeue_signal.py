"""SLURM's requeue signal, when it reaches every process of the job. A mock stands in for `scontrol`."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from tests.launch.jobs import Model, at, loader, run_python, trainer, unbroken_weights, write_script
from tests.ranks import free_port, run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def become_task(folder, tasks, scontrol=""):
    """Look like a task of a SLURM job, with a process group of its own."""
    rank = os.environ.pop("RANK", "0")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_JOB_NAME="train")
    os.environ.update(SLURM_NTASKS=str(tasks), SLURM_NTASKS_PER_NODE=str(tasks), SLURM_JOB_ID="4711")
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    if rank == "0":
        (folder / "scontrol").write_text(f'#!/bin/sh\n{scontrol}\necho "$@" >> {folder}/calls\n')
        (folder / "scontrol").chmod(0o755)


def signal_group(number=signal.SIGUSR1):
    """From outside, as a scheduler's comes."""
    subprocess.run(["sh", "-c", f"kill -{int(number)} -{os.getpgrp()}"], start_new_session=True, check=True)


def signal_group_and_see_children_live(number=signal.SIGUSR1):
    children = multiprocessing.active_children()
    signal_group(number)
    children[0].join(0.5)
    assert all(child.is_alive() for child in children)


@contextmanager
def preempted():
    with pytest.raises(SystemExit) as stop:
        yield
    assert stop.value.code == 143


def assert_requeued(folder, step):
    assert (folder / "calls").read_text() == "requeue 4711\n"
    assert torch.load(folder / "hpc_ckpt_1.ckpt")["global_step"] == step


@pytest.mark.parametrize(
    ("name", "persistent", "step"),
    [("SIGUSR1", False, 1), ("SIGUSR1", True, 7), ("SIGHUP", False, 1), ("SIGTERM", False, 1)],
)
def test_forked_workers_outlast_it_and_the_next_run_resumes(tmp_path, name, persistent, step):
    number = signal.Signals[name]

    def in_step(model):
        if model.global_step == step:
            signal_group_and_see_children_live(number)

    def fit(model):
        data = loader(num_workers=2, persistent_workers=persistent)
        trainer(default_root_dir=tmp_path, plugins=SLURMEnvironment(requeue_signal=number)).fit(model, data)
        return model.weight.detach()

    def work():
        become_task(tmp_path, 2)
        with preempted():
            fit(Model(in_step))
        return fit(Model())

    for weight in run_ranks(work):
        torch.testing.assert_close(weight, unbroken_weights())
    assert_requeued(tmp_path, step + 1)


@pytest.mark.interpreters
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_that_are_still_starting_and_their_resource_tracker_outlast_it(tmp_path, context):
    body = f"""
        from tests.adapters.test_requeue_signal import become_task, signal_group, signal_group_and_see_children_live

        if __name__ == "__main__":
            become_task(Path.cwd(), 1)
            data = loader(num_workers=1, multiprocessing_context="{context}")
            trainer(1).fit(Model(lambda _: signal_group_and_see_children_live()), data)
        else:  # a spawned worker's imports
            signal_group()
        """
    path = write_script(tmp_path / "train.py", body)
    # This hook runs before Lockstep's own.
    first = "import os, signal\nos.register_at_fork(after_in_child=lambda: os.killpg(0, signal.SIGUSR1))\n"
    (tmp_path / "train.py").write_text(first + (tmp_path / "train.py").read_text())
    code, output = run_python(tmp_path, path, env={"MASTER_PORT": str(free_port()), "PYTHONWARNINGS": "default"})
    assert code == 143, output
    assert "resource_tracker" not in output
    assert_requeued(tmp_path, 1)


def test_a_handler_of_the_users_runs_in_the_rank_and_not_in_its_workers(tmp_path):
    def handler(*_):
        (tmp_path / f"heard.{os.getpid()}").touch()

    def work():
        become_task(tmp_path, 1)
        signal.signal(signal.SIGUSR1, handler)
        model = Model(at(1, 0, lambda _: signal_group_and_see_children_live()))
        trainer(1, default_root_dir=tmp_path).fit(model, loader(num_workers=1))
        return os.getpid()

    (pid,) = run_ranks(work, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"heard.{pid}", "scontrol"]


def test_a_process_forked_in_a_hook_outlasts_it_and_can_still_be_terminated(tmp_path):
    def in_step(model):
        running = multiprocessing.Event()
        (child := multiprocessing.Process(target=lambda: (running.set(), time.sleep(20)))).start()
        running.wait()
        signal_group_and_see_children_live()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    def work():
        become_task(tmp_path, 1)
        with preempted():
            trainer(1, default_root_dir=tmp_path).fit(Model(in_step), loader())

    run_ranks(work, 1)
    assert_requeued(tmp_path, 1)


def test_scontrol_outlasts_a_second_signal_and_the_sigterm_that_it_causes(tmp_path):
    def work():
        become_task(tmp_path, 1)
        signals = "import os, signal\nos.killpg(0, signal.SIGUSR1)\nos.killpg(0, signal.SIGTERM)\n"
        note = f"open('{tmp_path}/calls', 'a').write('requeue 4711\\n')\n"
        (tmp_path / "scontrol").write_text(f"#!{sys.executable}\n{signals}{note}")  # a shell unblocks signals
        with preempted():
            trainer(1, default_root_dir=tmp_path).fit(Model(lambda _: signal_group()), loader())

    run_ranks(work, 1)
    assert_requeued(tmp_path, 1)


def test_no_rank_exits_before_the_job_is_requeued(tmp_path):
    """Under `srun --kill-on-bad-exit`, its 143 would end rank 0 and the job."""

    def work():
        become_task(tmp_path, 2, scontrol="sleep 1")
        with preempted():
            trainer(default_root_dir=tmp_path).fit(Model(lambda _: signal_group()), loader())
        assert_requeued(tmp_path, 1)

    run_ranks(work)


def test_an_evaluation_is_requeued_too(tmp_path):
    class Signalled(Model):
        def test_step(self, ids, index):
            signal_group_and_see_children_live()

    def work():
        become_task(tmp_path, 2)
        with preempted():
            trainer(default_root_dir=tmp_path).test(Signalled(), loader(num_workers=1))

    run_ranks(work)
    assert (tmp_path / "calls").read_text() == "requeue 4711\n"
