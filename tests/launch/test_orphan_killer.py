import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from lightning_lockstep import LockstepStrategy
from lightning_lockstep.launch import orphan_killer, worker_processes
from tests.launch.jobs import Model, loader, trainer, wait_until
from tests.ranks import try_ranks

pytestmark = pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="needs Linux")


def test_the_orphan_killer_ends_with_the_last_rank_and_says_nothing(capfd):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as rank:
        killer = orphan_killer.start_orphan_killer([rank.pid])
    assert (killer.wait(30), rank.returncode, capfd.readouterr().err) == (0, 0, "")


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
        worker_processes.GRACE_S = 0.2
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        trainer(strategy=LockstepStrategy(start_method="fork")).fit(Model(in_step), loader())

    assert try_ranks(work, 1)[0].exit_code == -signal.SIGKILL
    with suppress(psutil.NoSuchProcess):
        stuck = psutil.Process(int(note.read_text()))
        try:
            wait_until(lambda: stuck.status() == psutil.STATUS_ZOMBIE, 10)
        finally:
            stuck.kill()
