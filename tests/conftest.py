import os
import signal
import sys
import sysconfig
from pathlib import Path

import pytest

# OpenMP's idle threads would otherwise spin on cores that other tests need. It reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Every interpreter that starts from here on finds the `sitecustomize` in this folder, and so do pytest-xdist's workers.
SITE = str(Path(__file__).with_name("site"))
if SITE not in os.environ.get("PYTHONPATH", "").split(os.pathsep):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), SITE]))

# Nox keeps transformers here, where tests and their ranks find it and the programs that they start do not.
if (apart := Path(sysconfig.get_path("purelib"), "apart")).is_dir():
    sys.path.append(str(apart))

collect_ignore = ["libraries", "slurm"]  # `nox -s libraries` and `nox -s slurm` name their folders

# Parts of the ids of the tests that start new interpreters, the longest tests first. They run in this order before
# all others, so that no worker is left with a long test at the end.
START_INTERPRETERS = (
    "experiments/test_command.py",
    "test_notebooks.py",
    "test_kernel.py",
    "test_a_short_run_reports_every_contender",
    "test_the_network_part_",
    "test_torchrun_",
    "test_torchs_older_launcher",
    "launch/test_script.py",
    "test_one_round_of_every_fault",
    "launch/fresh/",
    "test_launcher.py",
    "test_new_interpreters_as_workers",
    "test_busy_workers_end_with_a_killed_rank",
    "test_with_ranks_that_are_started_for_each_call",
    "test_the_caller_of_short_lived_ranks",
    "test_a_checkpoint_is_plain_and_loads_without_this_package",
)


@pytest.fixture(scope="session", autouse=True)
def usual_signals():
    """Undo what `nohup` or a shell's background job does to signals, for the tests and for all that they start.

    A new program inherits an ignored signal, but gets the default action for one that has a handler. So a handler that
    does nothing serves the programs, and leaves this process as safe as it was.
    """
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Tests send these two to this very process.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


@pytest.fixture(autouse=True)
def plain_loader_classes():
    """Undo Lightning's patches of the loader classes, which it leaves behind when a `*_dataloader` hook raises."""
    yield
    if (data := sys.modules.get("torch.utils.data")) is None:
        return
    classes = [data.DataLoader, data.BatchSampler]
    for cls in classes:
        classes.extend(cls.__subclasses__())
        for name in ("__init__", "__setattr__", "__delattr__"):
            # A later Trainer call in the same test wraps the patch again, and then takes it for the original.
            while is_lightnings_patch(method := vars(cls).get(name)):
                setattr(cls, name, method.__wrapped__)
            if f"__old{name}" in vars(cls):
                delattr(cls, f"__old{name}")


def is_lightnings_patch(method):
    return getattr(method, "__globals__", {}).get("__name__", "").endswith("fabric.utilities.data")


@pytest.hookimpl(tryfirst=True)  # `-m` must see the marks
def pytest_collection_modifyitems(items):
    def place(item):
        unlisted = len(START_INTERPRETERS) + (not item.get_closest_marker("interpreters"))
        return next((index for index, part in enumerate(START_INTERPRETERS) if part in item.nodeid), unlisted)

    for item in items:
        if place(item) < len(START_INTERPRETERS):
            item.add_marker("interpreters")
    items.sort(key=place)


@pytest.hookimpl(tryfirst=True)  # before any fixture
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
