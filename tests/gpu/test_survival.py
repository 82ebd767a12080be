"""A lost rank and a lack of memory, where the device runs behind its host."""

import os
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.adapters.test_out_of_memory import SPLIT
from tests.chaos.survival import Plan, play
from tests.entropies import Classifier, history
from tests.gpu.models import Logged, state_of
from tests.toys import ONE_PARAMETER_A_BUCKET, assert_all_equal, loader, plain, rank

KILL = Plan("kill", "simulated GPU", size=2, next_size=3, rank=0, batch=7, calls=1500, room=2)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("plan", [KILL, replace(KILL, fault="backward", accumulation=2)], ids=lambda plan: plan.fault)
def test_the_run_ends_as_an_unbroken_one(plan):
    assert play(plan) == []


def test_a_rank_that_is_in_backward_when_another_dies_rescues_the_run(hardware, tmp_path):
    """NCCL's error comes between two of its buckets. Torchrun asks torch's watchdog to end the process then."""

    class Struck(Logged):
        def hidden(self, ids):
            hidden = super().hidden(ids)
            if self.global_step == 3:
                hidden.register_hook(lambda _: time.sleep(1) if rank() == 0 else None)
            return hidden

        def on_before_backward(self, loss):
            if (self.global_step, rank()) == (3, 1):
                hardware.synchronize()
                os.kill(os.getpid(), signal.SIGKILL)

    def work(strikes):
        model = Struck()
        if not strikes:
            model.on_before_backward = lambda loss: None
        strategy = {"rescue_dir": tmp_path, **ONE_PARAMETER_A_BUCKET}
        hardware.trainer(strategy).fit(model, loader(12 * hardware.size))
        return state_of(model)

    outcomes = hardware.attempt(partial(work, True), env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    assert "has saved step 3" in outcomes[0].output, outcomes[0]
    expected = plain(Logged(), torch.arange(12 * hardware.size).split(2 * hardware.size))
    assert_all_equal(hardware.run(partial(work, False)), expected, 1e-9)


class Short(Classifier):
    def training_step(self, ids, index):
        loss = super().training_step(ids, index)
        if self.global_rank == 1 and len(ids) > 1:
            raise torch.OutOfMemoryError
        return loss


def test_a_split_batch_s_cross_entropies_are_one_process_s(hardware):
    def work():
        for kind in ("ordinary", "pixels", "learned factors"):
            found = history(Short(kind), partial(hardware.trainer, SPLIT))
            expected = history(Classifier(kind), hardware.lone_trainer, hardware.size)
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-9, equal_nan=True)

    hardware.run(work)
