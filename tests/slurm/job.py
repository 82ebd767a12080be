"""What each task runs, in the job's folder. With the argument `hold`, a job's first run waits in one step.

It writes `held.RANK` there, and `signalled.RANK` once a signal has come. It goes on when the file `go` exists.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_lockstep.adapters.trainer.signals import current_guard
from lightning_lockstep.job.lifetime import current_world
from tests.launch.jobs import wait_until
from tests.toys import Toy, loader, trainer, weights

SAMPLES, EPOCHS, HELD_STEP = 47, 2, 2


class Job(Toy):
    def training_step(self, ids, index):
        if "hold" in sys.argv and not RUN and self.global_step == HELD_STEP:
            workers = multiprocessing.active_children()
            Path(f"held.{RANK}").touch()
            wait_until(lambda: current_guard(current_world()).pending, 120)
            Path(f"signalled.{RANK}").touch()
            wait_until(Path("go").exists, 60)
            assert [worker.is_alive() for worker in workers] == [True, True]
        return super().training_step(ids, index)

    def on_train_batch_end(self, *_):
        """Not after `fit`, since SLURM ends a requeued job at once."""
        torch.save({"weights": weights(self), "seen": self.seen}, f"run{RUN}.rank{RANK}.pt")


if __name__ == "__main__":
    RANK, RUN = int(os.environ["SLURM_PROCID"]), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    model, data = Job(), loader(SAMPLES, num_workers=2, persistent_workers=True)
    savers = [OnExceptionCheckpoint(".")] if "save" in sys.argv else []
    trainer(devices=2, max_epochs=EPOCHS, callbacks=savers, enable_checkpointing=bool(savers)).fit(model, data)
