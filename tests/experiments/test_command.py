"""The command itself, in new interpreters."""

import os
import subprocess
import sys

import pytest

from lightning_lockstep.experiments import report
from lightning_lockstep.experiments.result import Result
from tests.docs.test_examples import SWEEPS_PAGE, run_examples

pytestmark = pytest.mark.timeout(360)  # a sweep starts many interpreters


def lockstep(folder, arguments):
    return python(folder, "-P", "-m", "lightning_lockstep.experiments", *arguments.split())


def python(folder, *arguments):
    command = [sys.executable, *arguments]
    # One thread each keeps the jobs quick on a busy machine.
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=350)


def test_a_sweep_compares_every_strategy_and_outlives_a_failed_job(tmp_path):
    (tmp_path / "own/strategy").mkdir(parents=True)
    (tmp_path / "own/strategy/broken.yaml").write_text("_target_: absent.Strategy\n")
    strategies = ["single", "broken", "lightning_ddp", "ddp", "dp", "dp_output", "parameter_server"]
    done = lockstep(
        tmp_path,
        f"-m --config-dir own strategy={','.join(strategies)} hardware=cpu trainer.max_epochs=2 hydra.sweep.dir=sweep",
    )
    assert done.returncode == 1, done.stderr
    assert "broken failed: strategy._target_=absent.Strategy cannot be imported" in done.stdout
    assert "The loss curves coincide" in done.stdout
    assert "It held network.head: 20.5 kB of weights" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Verdict: use ")
    assert (tmp_path / "sweep/report.html").is_file()

    comparison = report.load(tmp_path / "sweep")
    assert [row.label for row in comparison.rows] == [name if name != "ddp" else "Lockstep" for name in strategies]
    results = [row.result for row in comparison.finished]
    assert [len(result.peak_bytes) for result in results] == [1, 2, 2, 2, 3, 2]
    assert [len(result.busy_share or []) for result in results] == [1, 0, 2, 2, 3, 0]
    assert [len(result.step_times) for result in results] == [1, 2, 2, 1, 1, 2]
    assert "Tip" not in done.stdout + done.stderr
    for result in results:
        assert result.train_loss == pytest.approx(results[0].train_loss, abs=1e-4)
        assert (result.batch_size, result.memory_source) == (64, "simulated")

    (tmp_path / "sweep/report.html").unlink()
    run_examples(SWEEPS_PAGE, tmp_path)
    assert (tmp_path / "sweep/report.html").is_file()


def test_large_outputs_fill_the_first_device_unless_they_have_their_own(tmp_path):
    done = lockstep(
        tmp_path,
        "-m experiment=large_output strategy=ddp,dp,dp_output hardware=simulated replicas=4 memory_budget=16MB "
        "batch_size=8 data.context=16 model.network.width=16 model.network.layers=1 trainer.max_steps=2 "
        "hydra/launcher=submitit_local hydra.sweep.dir=out",
    )
    assert done.returncode == 0, done.stderr
    ddp, dp, dp_output = (Result.read(tmp_path / "out" / number) for number in "012")
    assert dp.peak_bytes[0] > 2 * max(dp.peak_bytes[1:])
    assert max(dp_output.peak_bytes[:4]) < 1.05 * min(dp_output.peak_bytes[:4])
    assert len(ddp.peak_bytes) == 4
    assert ddp.largest_batch > dp_output.largest_batch >= dp.largest_batch > 0
    for result in (ddp, dp, dp_output):
        assert (result.samples_per_second, result.busy_share) == (None, None)
        assert result.largest_batch_samples_per_second > 0
        assert (max(result.peak_bytes) <= 16e6) == (result.largest_batch >= 8)


def test_a_script_that_compares_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(
        "from lightning_lockstep.experiments.sweep import compare\n"
        "print('the script starts', flush=True)\n"
        "rows = compare('hardware=cpu', 'trainer.max_steps=2', 'simulate_memory=false', 'verify=true',"
        " 'strategy=lockstep', folder='out').finished\n"
        "print([row.label for row in rows])\n"
    )
    done = python(tmp_path, "script.py")
    assert done.stdout.splitlines()[-1] == "['Lockstep']", done.stderr
    assert "Tip" not in done.stdout + done.stderr
    assert done.stdout.count("verify: ok: 2 ranks match one process") == 1
    assert done.stdout.count("the script starts") == 1


def test_bad_input_ends_in_one_line(tmp_path):
    done = lockstep(tmp_path, "data=idx data.path=.")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: . has no train-images-idx3-ubyte")
    assert len(done.stderr.splitlines()) == 1
