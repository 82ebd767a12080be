"""Cross-entropies on GPUs, where their divisors stay on the device."""

import pytest
import torch

from tests.entropies import LOSSES, Classifier, history
from tests.gpu.hardware import Hardware
from tests.gpu.test_counts import count

pytestmark = pytest.mark.timeout(360)  # one job runs many fits


def test_weights_gradients_and_logged_losses_are_one_process_s(hardware):
    def work():
        found = {kind: history(Classifier(kind), hardware.trainer) for kind in LOSSES}
        return found, {kind: history(Classifier(kind), hardware.lone_trainer, hardware.size) for kind in LOSSES}

    for found, expected in hardware.run(work, timeout_s=340):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9, equal_nan=True)


@pytest.mark.simulated_gpu
def test_the_host_never_waits_and_every_loss_takes_three_exchanges():
    hardware = Hardware.simulated()

    def work():
        return {kind: ((found := count(hardware, Classifier(kind))).waits, found.exchanges) for kind in LOSSES}

    expected = dict.fromkeys(LOSSES, ([], 3))
    assert hardware.run(work, timeout_s=340) == [expected] * 2
