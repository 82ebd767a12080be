import multiprocessing
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import segments
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the supervisor adopts orphans as only Linux can")


def test_one_round_of_every_fault():
    command = [sys.executable, "-m", "tests.chaos", "--rounds", "15", "--starts", "external", "fork"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=170)
    assert "15 rounds, 0 went wrong" in run.stdout, run.stdout + run.stderr


@pytest.fixture
def segment():
    path = segments.FOLDER / f"lockstep-test-{secrets.token_hex(4)}"
    with path.open("w") as file:
        yield file
    path.unlink()


def test_an_isolated_job_sees_its_own_segments_only(segment):
    name = f"lockstep-test-{secrets.token_hex(4)}"

    def work():
        if segments.isolate():
            (segments.FOLDER / name).touch()
            return segments.names()

    if (seen := run_ranks(work, 1)) == [None]:
        pytest.skip("needs the privilege to make a mount namespace")
    assert seen == [{name}]
    assert name not in segments.names()


def test_a_segment_that_a_living_process_holds_is_no_leak(segment):
    name = Path(segment.name).name
    lock = multiprocessing.get_context("spawn").Lock()
    both = {name, f"sem.{lock._semlock.name.lstrip('/')}"}
    assert both <= segments.names()
    assert segments.abandoned(both) == set()
    segment.close()
    assert segments.abandoned(both) == {name}
