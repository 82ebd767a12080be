"""`python -m tests.gpu`, on one of its tests. The usual run of pytest has all of them."""

import re

import pytest

from tests.launch.jobs import run_python


@pytest.mark.interpreters
def test_it_prints_its_figures_without_xdist(tmp_path):
    options = ["-p", "no:xdist", "-p", "no:cacheprovider", "-k", "a_nan_has_reached"]
    code, output = run_python(tmp_path, "-m", "tests.gpu", "--simulated", *options)
    assert code == 0, output
    assert re.search(r"^\| weights that a nan has reached are not saved\[simulated\] \| \d+\.\d \|$", output, re.M)
