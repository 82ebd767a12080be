"""A small model whose steps can be made to misbehave, and ways to run whole programs around it."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import lightning as L
import psutil
import torch
from torch.utils.data import DataLoader

from lightning_lockstep import LockstepStrategy

ROOT = Path(__file__).parents[2]


class Model(L.LightningModule):
    """Calls `in_step(self)` in every training step."""

    def __init__(self, in_step=None):
        super().__init__()
        self.in_step = in_step
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5]))

    def forward(self, ids):
        return (torch.stack([ids.sin(), ids.cos()], 1) @ self.weight - ids / 8).square()

    def training_step(self, ids, index):
        if self.in_step:
            self.in_step(self)
        return self(ids).mean()

    def test_step(self, ids, index):
        self.log("loss", self(ids).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def at(step, rank, action):
    """An `in_step` that calls `action` in one step of one rank."""
    return lambda model: action(model) if (model.global_step, model.global_rank) == (step, rank) else None


def hold_the_gil():
    """Never return, and let no other thread or signal handler run. Unlike a busy loop, this leaves the core free."""
    library, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    library.pthread_mutex_init(mutex, None)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


def loader(**options):
    return DataLoader(torch.arange(23.0), batch_size=2, **options)


def trainer(devices=2, strategy=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_epochs": 2, **quiet, **options}
    return L.Trainer(accelerator="cpu", devices=devices, strategy=strategy or LockstepStrategy(), **options)


def unbroken_weights(size=2, epochs=2):
    """What one process gets, with plain torch."""
    model = Model()
    optimizer = model.configure_optimizers()
    for ids in torch.arange(23.0).split(2 * size) * epochs:
        optimizer.zero_grad()
        model(ids).mean().backward()
        optimizer.step()
    return model.weight.detach()


def write_script(path, body):
    path.write_text("from tests.launch.jobs import *\n" + textwrap.dedent(body))
    return str(path)


def without_hydra(folder):
    """Variables under which no new interpreter can import Hydra or OmegaConf, as if they were not installed."""
    (folder / "site").mkdir()
    usual = (ROOT / "tests/site/sitecustomize.py").read_text()  # which this one hides
    (folder / "site" / "sitecustomize.py").write_text(f"{usual}\nsys.modules.update(hydra=None, omegaconf=None)\n")
    return {"PYTHONPATH": _python_path(folder / "site")}


def _python_path(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), str(ROOT), os.environ.get("PYTHONPATH")]))


@contextmanager
def running(command, folder, log_name="log.txt", env=None):
    """A program in a session of its own, which is emptied afterwards."""
    environment = {**os.environ, "PYTHONPATH": _python_path(), "PYTHONWARNINGS": "ignore", **(env or {})}
    with open(folder / log_name, "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_python(folder, *arguments, env=None):
    """Returns the exit code and all that was printed. A process left behind fails the test."""
    with running([sys.executable, *arguments], folder, env=env) as process:
        code = process.wait(150)
        wait_until(lambda: not _in_session(process.pid), 10)
    return code, (folder / "log.txt").read_text()


def wait_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s"
        time.sleep(0.05)


def _in_session(leader):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
