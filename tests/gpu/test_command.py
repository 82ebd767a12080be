"""`python -m tests.gpu`, on two of its tests. The usual run of pytest has all of them."""

import re

import pytest

from tests.launch.jobs import run_python


@pytest.mark.interpreters
def test_it_prints_each_part_s_figures_before_the_next_begins(tmp_path):
    options = ["-p", "no:xdist", "-p", "no:cacheprovider", "-k", "a_nan_has_reached or peak_cannot"]
    options += ["--part", "simulator", "--part", "faults"]
    code, output = run_python(tmp_path, "-m", "tests.gpu", "--simulated", *options)
    assert code == 0, output
    assert re.search(r"^\| weights that a nan has reached are not saved\[simulated\] \| \d+\.\d \|$", output, re.M)
    assert output.index("| Fault |") < output.index("The part faults took") < output.index("test_simulator.py")
