"""`python -m tests.gpu` runs the GPU tests and prints their figures. Further arguments go to pytest.

It runs from a clone, with nothing of Lockstep's installed. `--simulated` takes the simulator in place of CUDA.
Each file of tests is a part, which is stopped within eight minutes.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_STOP_S = 10
MOST_PART_S = 450  # This leaves half a minute of eight for pytest to start.


class Parts:
    """A pytest plugin that runs one file after another, each within its time, and prints a file's figures at its end.

    The figures are what the tests give to `record_property`.
    """

    def __init__(self):
        self.slow_stops = []
        self._fits, self._stops_s = {}, {}
        self._started = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items.sort(key=lambda item: item.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item, nextitem):
        from tests.gpu.hardware import Hardware

        if self._started is None:
            self._started = time.monotonic()
            Hardware.deadline = self._started + MOST_PART_S
        result = yield
        if nextitem is None or nextitem.path != item.path:
            took = f"The part {name_of(item.path)} took {time.monotonic() - self._started:.0f} s."
            terminal = item.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write("\n\n".join(["", *self._tables(), took, ""]), flush=True)
            self._fits, self._stops_s, self._started = {}, {}, None
        return result

    def pytest_runtest_logreport(self, report):
        for name, value in report.user_properties if report.when == "call" else ():
            if name == "fit":
                self._fits[value[0]] = value[1:]
            elif name == "stop_s":
                fault = report.nodeid.rpartition("::test_")[2].replace("_", " ")
                self._stops_s[fault] = value
                if value > MOST_STOP_S:
                    self.slow_stops.append(fault)

    def _tables(self):
        if self._fits:
            rows = [
                f"| {name} | {step_s * 1e3:.1f} | {peak / 1e6:.2f} |" for name, (step_s, peak) in self._fits.items()
            ]
            yield "\n".join(
                ["| Strategy, optimizer | Step, ms | Peak on rank 0's device, MB |", "|---|---|---|", *rows]
            )
        if self._stops_s:
            rows = [f"| {name} | {seconds:.1f} |" for name, seconds in self._stops_s.items()]
            yield "\n".join(["| Fault | Until no rank is left, s |", "|---|---|", *rows])


def name_of(path):
    return path.stem.removeprefix("test_")


def describe_cuda():
    import torch

    from tests.gpu.hardware import Hardware

    if not torch.cuda.is_available():
        sys.exit("Torch finds no CUDA device. Pass --simulated to run the same tests on the simulator.")
    hardware, nccl = Hardware.cuda(), ".".join(map(str, torch.cuda.nccl.version()))
    text = f"{hardware.size} ranks on {hardware.cards} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    shared = " The ranks share a card and talk through sockets, so the times say little." * (hardware.cards == 1)
    return f"{text}, NCCL {nccl}.{shared}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    files = {name_of(path): str(path) for path in sorted(Path(__file__).parent.glob("test_*.py"))}
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--part", action="append", choices=files, help="run only this part. It may be repeated")
    options, more = parser.parse_known_args()
    sys.path.insert(1, str(ROOT / "plugin"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "plugin"), os.environ.get("PYTHONPATH")]))

    print("Simulated: the times of steps mean nothing." if options.simulated else describe_cuda(), flush=True)
    chosen, parts = [files[name] for name in options.part or files], Parts()
    mark = "simulated_gpu" if options.simulated else "gpu"
    # The project's usual options need plugins that this machine may lack.
    code = pytest.main([*chosen, "-m", mark, "-o", "addopts=", "--tb=short", *more], [parts])
    if parts.slow_stops and not options.simulated:
        sys.exit(f"These took more than {MOST_STOP_S} s to stop: {', '.join(parts.slow_stops)}.")
    sys.exit(code)


if __name__ == "__main__":
    main()
