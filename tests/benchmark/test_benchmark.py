"""The benchmark runs and reports correctly. Nothing here depends on a speed."""

import json
import subprocess
import sys

import pytest

from lightning_lockstep.experiments.benchmark import report
from lightning_lockstep.experiments.benchmark.balance import Dividing, PaddedText, padded_work_saved
from lightning_lockstep.experiments.benchmark.command import main
from lightning_lockstep.experiments.benchmark.contenders import ContenderFailed
from lightning_lockstep.experiments.benchmark.data import FirstStep, HoldPredictions, Predict
from lightning_lockstep.experiments.benchmark.race import Race, run_races
from tests.ranks import run_ranks


def test_a_short_run_reports_every_contender(tmp_path):
    options = "--only steps,guards,all_reduce --workloads lenet --optimizers fused --peers tuned,bare,lockstep_dp,gloo"
    command = [sys.executable, "-m", "lightning_lockstep.experiments.benchmark", *options.split()]
    command += ["--device", "cpu", "--rounds", "2", "--turn-s", "0.01", "--out", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    races = json.loads((tmp_path / "benchmark.json").read_text())["races"]
    rounds = {title: {name: len(times) for name, times in race["seconds"].items()} for title, race in races.items()}
    assert rounds["lenet, fused AdamW"] == {"lockstep": 2, "tuned": 2, "bare": 2, "lockstep_dp": 2}
    assert rounds["guards"] == {"guards off": 4, "guards on": 4}
    assert rounds["all-reduce, 16 MiB"] == {"lockstep": 2, "gloo": 2}
    assert "| all-reduce, 16 MiB | µs | Time against Lockstep |" in (tmp_path / "benchmark.md").read_text()


class Scripted:
    def __init__(self, name, log, fails_at=None):
        self.name, self.log, self.fails_at = name, log, fails_at

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def close(self, patient):
        pass

    def replies(self):
        return [1.0, 1.0]

    def turn(self, steps):
        if self.log.count(self.name) == self.fails_at:
            raise ContenderFailed("gone")
        self.log.append(self.name)
        return [1.0, 2.0] if steps else [{}, {}]


def test_rounds_interleave_and_a_failed_contender_is_dropped():
    log = []
    starters = {"a": lambda: Scripted("a", log), "b": lambda: Scripted("b", log), "c": lambda: Scripted("c", [], 0)}
    (race,) = run_races(starters, rounds=3, turn_s=1)
    assert [sorted(log[start : start + 2]) for start in (0, 2, 4)] == [["a", "b"]] * 3
    assert race.seconds == {"a": [2.0] * 3, "b": [2.0] * 3}
    assert "| c | failed |" in report.race_table("title", race)


def test_a_table_has_ratios_by_round_and_only_the_facts_that_were_measured():
    ours = [{"optimizer_state_bytes": size, "collectives_per_step": count} for size, count in ((4e6, 3), (6e6, 3.1))]
    race = Race({"lockstep": [1, 2, 4], "ddp": [2, 4, 8]}, {"lockstep": ours, "ddp": [{"memory_bytes": None}] * 2})
    header, _, *rows = report.race_table("mlp", race).splitlines()
    assert header == "| mlp | ms | Time against Lockstep | MB of optimizer state | Collectives a step |"
    assert rows == [
        "| Lockstep | 2,000 (1,500 to 3,000) |  | 5.0 | 3.1 |",
        "| Lightning `ddp` | 4,000 (3,000 to 6,000) | 2.00x (2.00 to 2.00) |  |  |",
    ]


def test_the_calls_of_the_part_data_run():
    def measure():
        return [calls("lockstep", 2, 0).measure(9000) for calls in (FirstStep, Predict, HoldPredictions)]

    assert [list(facts) for _, facts in run_ranks(measure)[0]] == [[], [], ["memory_bytes"]]


def test_the_calls_of_the_part_balance_run():
    def measure():
        return [PaddedText("balanced", 2, 0).measure(3)[0], Dividing("sum", 1, 0).measure(4)[0]]

    assert all(seconds > 0 for seconds in run_ranks(measure)[0])


def test_balancing_saves_more_padded_work_on_more_ranks():
    assert 0.3 < padded_work_saved(2, batches=20) < padded_work_saved(8, batches=20) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [("--only speed", "'speed' is not one of steps"), ("--rounds 0", "not a positive"), ("--ranks 1", "2 or more")],
)
def test_bad_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit):
        main(options.split())
    assert message in capsys.readouterr().err
