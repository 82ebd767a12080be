"""A lost rank and a lack of memory, where the device runs behind its host."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.adapters.test_out_of_memory import SPLIT
from tests.chaos.survival import Plan, play
from tests.entropies import Classifier, history

KILL = Plan("kill", "simulated GPU", size=2, next_size=3, rank=0, batch=7, calls=1500, room=2)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("plan", [KILL, replace(KILL, fault="backward", accumulation=2)], ids=lambda plan: plan.fault)
def test_the_run_ends_as_an_unbroken_one(plan):
    assert play(plan) == []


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
