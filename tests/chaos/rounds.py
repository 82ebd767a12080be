"""Supervising one round, in a process of its own that adopts whatever the job leaves behind."""

import atexit
import ctypes
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import torch
from lightning.pytorch.utilities import rank_zero_only

from tests.chaos import job, segments
from tests.chaos.plans import OUTER_FAULTS, Plan
from tests.ranks import free_port

BOUND_S = 10
_START_LIMIT_S = 90
_ORPHAN_S = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ROOT = Path(__file__).parents[2]


@dataclass
class Verdict:
    plan: Plan
    problems: list[str]
    stop_s: float
    log: str


def play(plan):
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    isolated = segments.isolate()
    segments_before = segments.names()
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp())  # a TemporaryDirectory would be removed by the first fork that exits
        cleanup.callback(shutil.rmtree, folder)
        try:
            codes, struck_at = _supervise(plan, folder, _start(plan, folder))
            deadline = time.time() + _ORPHAN_S
            while _survivors() and time.time() < deadline + (BOUND_S if codes[0] and codes[0] < 0 else 0):
                time.sleep(0.02)
            stop_s = time.time() - (struck_at or time.time())
            left = len(_survivors())
        finally:
            for process in _survivors():
                with suppress(psutil.Error):
                    process.kill()
        log = (folder / "log.txt").read_text(errors="replace")
        if None in codes:
            problems = ["hang"]
        else:
            problems = [f"orphan: {left} left"] if left else []
            problems += [f"slow: {stop_s:.1f} s"] if stop_s > BOUND_S else []
            problems += _judge_ending(plan, codes, log, folder) if struck_at else ["no fault was injected"]
    leaked = segments.names() - segments_before
    if leaked and not isolated:
        time.sleep(0.5)  # another job that has just ended may still be removing its own
        leaked = segments.abandoned(leaked)
    problems += [f"leaked segment: {name}" for name in sorted(leaked)]
    return Verdict(plan, problems, stop_s, log)


def _start(plan, folder):
    if plan.start != "external":
        return [_fork(plan, folder, {})]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(plan.size)}
    return [_fork(plan, folder, {**shared, "LOCAL_RANK": str(rank)}) for rank in range(plan.size)]


def _fork(plan, folder, environment):
    """A process that runs the job and ends as an interpreter would, without having paid for the imports."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # a job never ends by itself
        log = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(environment, PYTHONWARNINGS="ignore", OMP_NUM_THREADS="1")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if plan.start == "script":
            os.chdir(_ROOT)
            os.execv(sys.executable, [sys.executable, "-m", job.__name__, json.dumps(asdict(plan)), str(folder)])
        rank_zero_only.rank = int(environment.get("LOCAL_RANK", 0))
        torch.set_num_threads(1)
        job.main(plan, folder)
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        atexit._run_exitfuncs()
        os._exit(code)


def _supervise(plan, folder, pids):
    """Returns the exit codes, with None for a hang, and the time of the fault."""
    codes, struck_at, began = dict.fromkeys(pids), None, time.time()
    while None in codes.values():
        if time.time() > (struck_at + 2 * BOUND_S if struck_at else began + _START_LIMIT_S):
            break
        time.sleep(0.01)
        for pid in [pid for pid, code in codes.items() if code is None]:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                codes[pid] = os.waitstatus_to_exitcode(ended[1])
        if faults := _notes(folder, "fault"):
            struck_at = faults[0]["time"]
        elif plan.fault in OUTER_FAULTS and not struck_at and len(ready := _notes(folder, "ready")) == plan.size:
            time.sleep(plan.delay_s)
            struck_at = time.time()
            _send(plan, ready, pids)
    return list(codes.values()), struck_at


def _send(plan, ready, leaders):
    target = ready[plan.rank]
    if plan.fault == "sigkill_worker":
        os.kill(target["workers"][0], signal.SIGKILL)
    elif plan.fault == "ctrl_c":
        for leader in leaders:
            os.killpg(leader, signal.SIGINT)
    elif plan.fault == "sigterm_all":  # as a scheduler does it
        for process in _survivors():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    else:
        os.kill(target["pid"], signal.SIGKILL if plan.fault == "sigkill" else signal.SIGTERM)


def _judge_ending(plan, codes, log, folder):
    problems = [f"unreadable checkpoint: {path.name}" for path in folder.glob("*.ckpt") if not _is_sound(path)]
    problems += [f"file left: {path.name}" for path in folder.glob(".*")]
    steps = [note["step"] for note in _notes(folder, "end")]
    if plan.fault in ("should_stop", "sigterm", "sigterm_all"):
        wanted = 0 if plan.fault == "should_stop" else 143
        if set(codes) != {wanted}:
            problems.append(f"wrong exit: {codes}")
        if len(steps) != plan.size or len(set(steps)) != 1:
            problems.append(f"different last steps: {steps}")
    elif 0 in codes:
        problems.append(f"false exit 0: {codes}")
    if plan.fault in ("sigterm", "sigterm_all", "exception") and not (folder / "on_exception.ckpt").exists():
        problems.append("no checkpoint")
    # A killed caller takes its fresh ranks with it, so nobody is left to speak.
    mute = plan.start == "fresh" and codes[0] < 0
    if plan.last_words and not mute and not re.search(plan.last_words, log[-1200:]):
        problems.append("cause not printed last")
    return problems


def _is_sound(path):
    try:
        weights = torch.load(path, weights_only=False)["state_dict"].values()
    except Exception:
        return False
    return all(weight.isfinite().all() for weight in weights)


def _notes(folder, subject):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{subject}*.json"))]


def _survivors():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
