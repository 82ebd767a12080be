import json

import torch

from tests.launch.jobs import run_python
from tests.libraries.search import search


def test_a_study_in_a_plain_script_runs_and_prunes_the_trials_of_one_process(tmp_path):
    code, output = run_python(tmp_path, "-m", "tests.libraries.search")
    assert code == 0, output
    assert output.count("A new study created") == 1
    trials, expected = json.loads((tmp_path / "trials.json").read_text()), search(1)
    for found in (trials, expected):
        assert [trial.pop("state") for trial in found] == ["COMPLETE", "COMPLETE", "PRUNED"]
    torch.testing.assert_close(trials, expected, rtol=0, atol=1e-6)
