import ctypes
import os
import secrets
import shutil
import subprocess

import pytest
import torch

from lightning_lockstep import LockstepStrategy
from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.job.lifetime import current_world
from tests.launch.jobs import Model, at, loader, run_python, trainer, unbroken_weights, write_script
from tests.ranks import run_ranks

CLONE_NEWNET = 0x40000000


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    path = write_script(
        tmp_path / "train.py",
        """
        from lightning.pytorch.callbacks import ModelCheckpoint

        steps = []

        def in_step(model):
            steps.append(model.global_step)
            if (model.global_step, model.global_rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (9, 1, "0"):
                os.kill(os.getpid(), signal.SIGKILL)

        saver = ModelCheckpoint("checkpoints", every_n_train_steps=4, save_last=True)
        trainer(callbacks=saver, enable_checkpointing=True).fit(model := Model(in_step), loader(), ckpt_path="last")
        torch.save((steps[0], model.weight.detach()), f"result{model.global_rank}.pt")
        """,
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    code, output = run_python(tmp_path, *launcher, "--max-restarts=1", path)
    assert code == 0, output
    for rank in range(2):
        resumed_at, weight = torch.load(tmp_path / f"result{rank}.pt")
        assert resumed_at == 8
        torch.testing.assert_close(weight, unbroken_weights())


def test_torchs_older_launcher_which_passes_the_local_rank_as_an_argument(tmp_path):
    body = """
        trainer().fit(model := Model(), loader())
        assert sys.argv[1:] == [f"--local-rank={model.local_rank}"]
        torch.save(model.weight.detach(), f"result{model.global_rank}.pt")
        """
    launcher = ["-m", "torch.distributed.launch", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    code, output = run_python(tmp_path, *launcher, write_script(tmp_path / "train.py", body))
    assert code == 0, output
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"result{rank}.pt"), unbroken_weights())


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def nodes():
    """The names of two network namespaces, joined by one link and to nothing else."""
    names = [f"lockstep-{secrets.token_hex(4)}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs `ip` and the privilege to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{index + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def move_to_node(nodes, devices):
    node, local_rank = divmod(int(os.environ["RANK"]), devices)
    with open(f"/run/netns/{nodes[node]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local_rank), MASTER_ADDR="192.0.2.1")
    os.environ.pop("GLOO_SOCKET_IFNAME", None)


@pytest.mark.parametrize("transport", ["auto", "distributed"])
def test_two_nodes_train_and_hear_of_each_others_errors(nodes, transport):
    def work():
        move_to_node(nodes, devices=2)
        trainer(2, LockstepStrategy(transport=transport), num_nodes=2).fit(model := Model(), loader())
        assert current_world().machines == [[0, 1], [2, 3]]
        with pytest.raises((RankFailedError, ZeroDivisionError)) as raised:
            failing = Model(at(1, 3, lambda _: 1 / 0))
            trainer(2, LockstepStrategy(transport=transport), num_nodes=2).fit(failing, loader())
        return model.weight.detach(), str(raised.value)

    results = run_ranks(work, 4)
    for weight, _ in results:
        torch.testing.assert_close(weight, unbroken_weights(size=4))
    assert all("Rank 3 raised ZeroDivisionError" in text for _, text in results[:3])


def test_a_cut_link_ends_both_nodes(nodes):
    def work():
        move_to_node(nodes, devices=1)
        cut = at(2, 1, lambda _: ip("-n", nodes[1], "link", "set", "wire", "down"))
        with pytest.raises(RankFailedError) as raised:
            trainer(1, num_nodes=2).fit(Model(cut), loader())
        return str(raised.value)

    first, second = run_ranks(work, timeout_s=60)
    assert first.startswith("Rank 1 (process") and "is unreachable" in first
    assert second.startswith("Rank 0 (process") and "is unreachable" in second
