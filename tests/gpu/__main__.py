"""`python -m tests.gpu` runs the GPU tests and prints their figures. Further arguments go to pytest.

It runs from a clone, with nothing of Lockstep's installed. `--simulated` takes the simulator in place of CUDA.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_STOP_S = 10


class Figures:
    """A pytest plugin that collects what the tests give to `record_property`."""

    def __init__(self):
        self.fits, self.stops_s = {}, {}

    def pytest_runtest_logreport(self, report):
        for name, value in report.user_properties:
            if name == "fit":
                self.fits[value[0]] = value[1:]
            elif name == "stop_s":
                self.stops_s[report.nodeid.rpartition("::test_")[2].replace("_", " ")] = value

    def tables(self):
        lines = ["| Strategy, optimizer | Step, ms | Peak on rank 0's device, MB |", "|---|---|---|"]
        lines += [f"| {name} | {step_s * 1e3:.1f} | {peak / 1e6:.2f} |" for name, (step_s, peak) in self.fits.items()]
        lines += ["", "| Fault | Until no rank is left, s |", "|---|---|"]
        return "\n".join(lines + [f"| {name} | {seconds:.1f} |" for name, seconds in self.stops_s.items()])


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
    parser.add_argument("--simulated", action="store_true")
    options, more = parser.parse_known_args()
    sys.path.insert(1, str(ROOT / "plugin"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "plugin"), os.environ.get("PYTHONPATH")]))

    started, figures = time.monotonic(), Figures()
    title = "Simulated: the times of steps mean nothing." if options.simulated else describe_cuda()
    mark = "simulated_gpu" if options.simulated else "gpu"
    # The project's usual options need plugins that this machine may lack.
    code = pytest.main([str(ROOT / "tests" / "gpu"), "-m", mark, "-o", "addopts=", "--tb=short", *more], [figures])
    print(f"\n{title}\n\n{figures.tables()}\n\nIt took {time.monotonic() - started:.0f} s.")
    if not options.simulated and (slow := [name for name, s in figures.stops_s.items() if s > MOST_STOP_S]):
        sys.exit(f"These took more than {MOST_STOP_S} s to stop: {', '.join(slow)}.")
    sys.exit(code)


if __name__ == "__main__":
    main()
