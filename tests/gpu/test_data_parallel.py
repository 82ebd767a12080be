"""Both DataParallel strategies end where one device does."""

from dataclasses import replace

import pytest
import torch

from lightning_lockstep import DataParallelStrategy
from lightning_lockstep.experiments.simulated import SimulatedAccelerator
from tests.data_parallel.helpers import Contrastive, fitted

SIZE = 3


@pytest.mark.parametrize("output_device", [None, -1])
def test_weights_equal_one_devices(hardware, output_device):
    if hardware.cards < 2 and output_device is not None:
        pytest.skip("needs two CUDA devices")

    def work():
        accelerator = SimulatedAccelerator() if hardware.is_simulated else "cuda"
        strategy = DataParallelStrategy(output_device, measure_busy=True)
        found = fitted(Contrastive(), strategy, hardware.cards, accelerator=accelerator)
        return found, fitted(Contrastive()), strategy.busy_seconds

    ((found, expected, busy_seconds),) = replace(hardware, size=1).run(work)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert all(seconds > 0 for seconds in busy_seconds[:7])
