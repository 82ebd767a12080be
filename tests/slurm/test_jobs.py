import shlex
import sys

import pytest
import torch

from tests.launch.jobs import wait_until
from tests.slurm.cluster import running_cluster
from tests.slurm.job import EPOCHS, HELD_STEP, SAMPLES
from tests.toys import Toy, assert_all_equal, plain

pytestmark = pytest.mark.timeout(400)

TASK = (sys.executable, "-m", "tests.slurm.job")
BATCHES = torch.arange(SAMPLES).split(4) * EPOCHS


@pytest.fixture
def cluster(tmp_path):
    with running_cluster() as cluster:
        yield cluster
    for log in tmp_path.glob("*.out"):
        print(log.read_text())


def submit_and_hold(cluster, folder, *arguments):
    (folder / "job.sh").write_text(
        "#!/bin/sh\n"
        "#SBATCH --nodes=1 --ntasks=2 --ntasks-per-node=2 --time=60 --open-mode=append\n"
        "#SBATCH --signal=SIGUSR1@300\n"
        f"srun --kill-on-bad-exit {shlex.join([*TASK, 'hold', *arguments])}\n"
    )
    job = cluster.run("sbatch", "--parsable", "job.sh", cwd=folder)
    wait_for_both_ranks(folder, "held")
    return job


def wait_for_both_ranks(folder, name):
    wait_until(lambda: len(list(folder.glob(f"{name}.*"))) == 2, 120)


def final_state(cluster, job):
    wait_until(lambda: cluster.state(job) in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 200)
    return cluster.state(job)


def results(folder, run, key):
    return [torch.load(folder / f"run{run}.rank{rank}.pt")[key] for rank in range(2)]


def samples(folder, run):
    return sorted(sample for batches in results(folder, run, "seen") for batch in batches for sample in batch)


def test_srun_ends_on_one_processs_weights(cluster, tmp_path):
    cluster.run("srun", "--ntasks=2", "--ntasks-per-node=2", *TASK, cwd=tmp_path)
    assert_all_equal(results(tmp_path, 0, "weights"), plain(Toy(), BATCHES))


@pytest.mark.parametrize("sender", ["scancel", "time limit"])
def test_a_signalled_job_is_requeued_and_ends_as_if_unbroken(cluster, tmp_path, sender):
    job = submit_and_hold(cluster, tmp_path)
    if sender == "scancel":
        cluster.run("scancel", "--signal=USR1", job)
    else:
        cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_for_both_ranks(tmp_path, "signalled")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    (tmp_path / "go").touch()

    assert final_state(cluster, job) == "COMPLETED"
    assert "Restarts=1" in cluster.run("scontrol", "show", "job", job).split()
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert samples(tmp_path, 0) == torch.cat(BATCHES[: HELD_STEP + 1]).tolist()
    assert samples(tmp_path, 1) == sorted(torch.cat(BATCHES[HELD_STEP + 1 :]).tolist())
    assert_all_equal(results(tmp_path, 1, "weights"), plain(Toy(), BATCHES))
    assert f"Requeued SLURM job {job}." in (tmp_path / f"slurm-{job}.out").read_text()


def test_scancel_stops_all_ranks_with_a_checkpoint_and_leaves_no_process(cluster, tmp_path):
    job = submit_and_hold(cluster, tmp_path, "save")
    assert sum(process.cmdline()[:3] == list(TASK) for process in cluster.job_processes()) == 6  # with the workers
    cluster.run("scancel", job)
    wait_for_both_ranks(tmp_path, "signalled")
    (tmp_path / "go").touch()

    assert final_state(cluster, job) == "CANCELLED"
    wait_until(lambda: not cluster.job_processes(), 10)
    checkpoint, expected = torch.load(tmp_path / "on_exception.ckpt"), plain(Toy(), BATCHES[: HELD_STEP + 1])
    saved = torch.cat([tensor.flatten() for tensor in checkpoint["state_dict"].values()])
    assert checkpoint["global_step"] == HELD_STEP + 1
    assert_all_equal([saved, *results(tmp_path, 0, "weights")], expected)
