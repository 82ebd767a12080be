"""The ways in which a Fabric's ranks come to exist."""

import lightning as L
import pytest
import torch

from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.fabric import LockstepStrategy
from tests.adapters.test_launcher import nothing_is_left  # noqa: F401
from tests.fabric.loops import alone, set_up, train
from tests.launch.jobs import run_python, write_script
from tests.toys import assert_all_equal, weights

SCRIPT = """
    from tests.fabric.loops import train

    fabric = L.Fabric(strategy="lockstep", accelerator="cpu", devices=2)
    fabric.launch()
    fabric.save("weights.ckpt", {"weights": train(fabric, 2)})
    if fabric.global_rank == 1:
        raise ValueError("a bad sample")
    time.sleep(600)
"""


@pytest.mark.interpreters
@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]])
def test_a_script_trains_and_a_fault_ends_it(launcher, tmp_path):
    code, output = run_python(tmp_path, *launcher, write_script(tmp_path / "script.py", SCRIPT))
    assert code == 1
    assert "Rank 1 raised ValueError: a bad sample" in output
    assert_all_equal([torch.load(tmp_path / "weights.ckpt")["weights"]], alone(train, 4))


@pytest.mark.interpreters
def test_a_function_runs_on_ranks_that_end_with_it(tmp_path):
    def failing(fabric):
        if fabric.global_rank == 1:
            raise ValueError("a bad sample")
        train(fabric, 2)

    fabric = L.Fabric(strategy="lockstep", accelerator="cpu", devices=2)
    with pytest.raises(RankFailedError, match="a bad sample"):
        fabric.launch(failing)
    assert_all_equal([fabric.launch(train, batch_size=2)], alone(train, 4))


def test_a_subclass_runs_on_forked_ranks_and_can_save_afterwards(tmp_path):
    class Program(L.Fabric):
        def run(self):
            return set_up(self)[0]

    program = Program(strategy=LockstepStrategy(start_method="fork"), accelerator="cpu", devices=2)
    model = program.run()
    program.save(tmp_path / "model.ckpt", {"model": model})
    assert torch.equal(torch.load(tmp_path / "model.ckpt")["model"]["head.bias"], weights(model)[-1:])
