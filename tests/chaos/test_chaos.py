import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the supervisor adopts orphans as only Linux can")
def test_one_round_of_every_fault():
    command = [sys.executable, "-m", "tests.chaos", "--rounds", "15", "--starts", "external", "fork"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=170)
    assert "15 rounds, 0 went wrong" in run.stdout, run.stdout + run.stderr
