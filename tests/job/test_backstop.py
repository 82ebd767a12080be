import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from lightning_lockstep import LockstepStrategy
from lightning_lockstep.job import backstop, deadlines
from tests.launch.jobs import Model, loader, trainer, wait_until
from tests.ranks import try_ranks


def as_a_plain_process():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]


def assert_ends(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        try:
            wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE, 10)
        finally:
            process.kill()


def test_the_backstop_ends_with_the_call_and_says_nothing():
    def work():
        as_a_plain_process()
        trainer(strategy=LockstepStrategy(start_method="fork"), max_steps=1).fit(Model(), loader())
        return [child.pid for child in psutil.Process().children()]

    (outcome,) = try_ranks(work, 1)
    assert outcome.value == [] and "is gone" not in outcome.output


def test_a_rank_that_has_not_joined_ends_with_its_starter_though_a_fork_lives_on(tmp_path):
    def work():
        backstop.start()
        (started,) = psutil.Process().children()
        for number in (signal.SIGTERM, signal.SIGUSR1):  # A scheduler's, which come while it is still starting.
            started.send_signal(number)
        rank = subprocess.Popen(["sleep", "60"])
        backstop.watch(rank.pid)
        (fork := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
        (tmp_path / "ids").write_text(f"{rank.pid} {fork.pid}")
        os.kill(os.getpid(), signal.SIGKILL)

    try_ranks(work, 1)
    rank, fork = map(int, (tmp_path / "ids").read_text().split())
    try:
        assert_ends(rank)
    finally:
        os.kill(fork, signal.SIGKILL)


def test_a_rank_that_holds_the_gil_does_not_outlive_a_killed_rank_zero(tmp_path):
    note = tmp_path / "stuck"

    def in_step(model):
        if model.global_rank:
            note.with_suffix(".draft").write_text(str(os.getpid()))
            note.with_suffix(".draft").rename(note)
            sum(range(10**10))
        wait_until(note.exists, 30)
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        deadlines.ORPHAN_S = 0.2
        as_a_plain_process()
        trainer(strategy=LockstepStrategy(start_method="fork")).fit(Model(in_step), loader())

    assert try_ranks(work, 1)[0].exit_code == -signal.SIGKILL
    assert_ends(int(note.read_text()))
