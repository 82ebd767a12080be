"""`python -m tests.chaos.elastic` times torchrun's restarts, from a kill to the end of the next step.

Two agents on loopback stand for two machines. In one run a rank is killed, and in the other a whole machine.
"""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from tests.launch.jobs import running, unbroken_weights, write_script
from tests.ranks import free_port

SCRIPT = """
    class Timed(Model):
        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                with open("steps", "a") as file:
                    print(self.global_step, self.trainer.num_nodes, time.time(), file=file)

    def in_step(model):
        if sys.argv[1] != "spared" and model.global_step == 4 and not os.path.exists("killed"):
            Path("killed").write_text(str(time.time()))
            if sys.argv[1] == "machine":
                os.kill(os.getppid(), signal.SIGKILL)  # its agent
            os.kill(os.getpid(), signal.SIGKILL)

    strategy = LockstepStrategy(rescue_dir="rescue", split_batches=True)
    trainer(1, strategy).fit(model := Timed(in_step), DataLoader(torch.arange(23.0), batch_size=4))
    if model.global_rank == 0:
        torch.save(model.weight.detach(), "weight.pt")
    """


def time_restart(lost):
    """Returns the seconds, and the number of machines afterwards."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, agents = Path(name), []
        script = write_script(folder / "train.py", SCRIPT)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        for role in ("spared", lost):
            settings = f"--rdzv-conf=is_host={int(role == 'spared')},last_call_timeout=10"
            agents.append(stack.enter_context(running([*torchrun, settings, script, role], folder, f"{role}.txt")))
        assert agents[0].wait(300) == 0, (folder / "spared.txt").read_text()
        steps = [line.split() for line in (folder / "steps").read_text().splitlines()]
        assert [int(step) for step, _, _ in steps] == list(range(1, 13)), steps
        torch.testing.assert_close(torch.load(folder / "weight.pt"), unbroken_weights())
        return float(steps[4][2]) - float((folder / "killed").read_text()), int(steps[4][1])


if __name__ == "__main__":
    for lost in ("rank", "machine"):
        seconds, nodes = time_restart(lost)
        print(f"A {lost} was killed. {seconds:.1f} s later the next step had ended, on {nodes} machine(s).", flush=True)
