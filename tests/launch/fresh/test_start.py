import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil
import pytest

from lightning_lockstep.errors import ConfigurationError, LockstepWarning
from lightning_lockstep.launch.fresh import start_ranks
from tests.launch.jobs import wait_until


def _start(work, count=1):
    environments = [{"LOCAL_RANK": str(rank + 1)} for rank in range(count)]
    return start_ranks(work, environments, threads=1, roots={}, log_dir=None)


def _gone(process, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_prints_tracebacks_and_exit_codes_reach_the_caller(capsys):
    def work():
        rank = int(os.environ["LOCAL_RANK"])
        print(f"héllo from {rank}" + "." * 200_000 * (rank == 1))
        if rank == 3:
            sys.exit(5)
        return 1 / (rank - 2)

    assert [rank.wait(60) for rank in _start(work, 3)] == [0, 1, 5]
    out, err = capsys.readouterr()
    assert all(f"héllo from {rank}" in out for rank in (1, 2, 3))
    assert out.count(".") == 200_000
    assert "[rank 2] Traceback" in err
    assert "return 1 / (rank - 2)" in err


def test_a_rank_outlives_the_thread_that_started_it_and_takes_its_workers_along(tmp_path):
    def work():
        worker = subprocess.Popen(["sleep", "60"])
        (tmp_path / "partial").write_text(str(worker.pid))
        (tmp_path / "partial").rename(tmp_path / "worker")
        time.sleep(60)

    ranks = []
    thread = threading.Thread(target=lambda: ranks.extend(_start(work)))
    thread.start()
    thread.join()
    while not (tmp_path / "worker").exists():
        with pytest.raises(subprocess.TimeoutExpired):
            ranks[0].wait(0.05)
    worker = psutil.Process(int((tmp_path / "worker").read_text()))
    ranks[0].kill()
    assert ranks[0].wait(10) == -signal.SIGKILL
    assert _gone(worker)


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_a_killed_ranks_named_semaphores_are_removed(tmp_path):
    def work():
        lock = multiprocessing.get_context("spawn").Lock()
        (tmp_path / "name").write_text(lock._semlock.name.lstrip("/"))
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,)).start()  # keeps the tracker waiting
        os.kill(os.getpid(), signal.SIGKILL)

    assert _start(work)[0].wait(60) == -signal.SIGKILL
    wait_until(lambda: not Path("/dev/shm", f"sem.{(tmp_path / 'name').read_text()}").exists(), 10)


def test_the_callers_default_socket_timeout_does_not_cut_the_start_short(in_rank):
    socket.setdefaulttimeout(1e-6)
    try:
        assert in_rank(int) == 0
    finally:
        socket.setdefaulttimeout(None)


def test_calls_share_the_interpreter_and_nothing_else(in_rank):
    def look():
        seen = hasattr(sys, "marked")
        sys.marked = True
        return os.getppid(), seen

    first, second = in_rank(look), in_rank(look)
    assert first == second == (first[0], False)


def test_an_edited_module_is_read_again_and_a_missed_reload_is_reported(in_rank, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = tmp_path / "being_edited.py"
    source.write_text("def value():\n    return 1\n")
    module = importlib.import_module(source.stem)
    assert in_rank(module.value) == 1
    source.write_text("def value():\n    return 222\n")
    with pytest.warns(LockstepWarning, match=r"being_edited\.py has been edited.*importlib\.reload\(being_edited\)"):
        assert in_rank(module.value) == 222
    with warnings.catch_warnings(action="error", category=LockstepWarning):
        assert in_rank(importlib.reload(module).value) == 222
    del sys.modules[source.stem]


def test_an_edit_before_the_first_call_is_reported_at_every_call(in_rank, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    source = tmp_path / "edited_early.py"
    source.write_text("def value():\n    return 1\n")
    module = importlib.import_module(source.stem)
    time.sleep(0.05)  # file times are coarse
    source.write_text("def value():\n    return 222\n")
    for _ in range(2):
        with pytest.warns(LockstepWarning, match="has been edited"):
            assert in_rank(module.value) == 222
    del sys.modules[source.stem]


def test_a_module_from_outside_the_path_keeps_its_name(in_rank, tmp_path, monkeypatch):
    (tmp_path / "from_a_hub.py").write_text("class Sample:\n    pass\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        module = importlib.import_module("from_a_hub")
    assert type(in_rank(module.Sample)) is module.Sample
    del sys.modules["from_a_hub"]


def test_a_setting_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_WARM", "maybe")
    with pytest.raises(ConfigurationError, match="LOCKSTEP_WARM='maybe'"):
        _start(int)


SCRIPT = """
import os, pathlib, pickle, sys, time
import psutil
from lightning_lockstep.launch.fresh import start_ranks

def start(work):
    return start_ranks(work, [{"LOCAL_RANK": "1"}], threads=1, roots={}, log_dir=None)[0]

class Outer:
    class Sample:
        pass

os.environ["LOCKSTEP_WARM"] = "0"
assert start(lambda: pathlib.Path("sent").write_bytes(pickle.dumps(Outer.Sample()))).wait() == 0
assert type(pickle.loads(pathlib.Path("sent").read_bytes())) is Outer.Sample
assert not psutil.wait_procs(psutil.Process().children(), timeout=10)[1]

del os.environ["LOCKSTEP_WARM"]
rank = start(lambda: time.sleep(120))
print("ready", flush=True)
rank.wait()
"""


def test_main_classes_turning_warmth_off_and_ending_with_a_killed_parent(tmp_path):
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            descendants = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert len(descendants) == 2
    assert all(map(_gone, descendants))
