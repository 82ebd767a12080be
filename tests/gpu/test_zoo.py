"""Losses as people write them, where their sums and counts stay on the device."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from tests.losses.forms import EXACT
from tests.losses.in_turn import Network, samples
from tests.toys import notices, weights

pytestmark = pytest.mark.timeout(360)  # one job runs many fits


class Module(L.LightningModule):
    def __init__(self, form):
        super().__init__()
        self.form, self.network = form, Network()

    def training_step(self, batch, index):
        return EXACT[self.form](self.network, self.network(batch["x"]), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_each_form_is_one_process_s_with_no_notice(hardware):
    forms = list(EXACT)[::8] if hardware.is_simulated else EXACT  # All would take the simulator a minute.

    def fitted(trainer, form, batch_size):
        trainer.fit(module := Module(form), DataLoader(samples(12 * hardware.size - 1), batch_size))
        return weights(module).cpu()

    def work():
        problems = {}
        for form in forms:
            with notices() as said:
                found = fitted(hardware.trainer({"unused_parameters": "ignore"}), form, 4)
            gap = (found - fitted(hardware.lone_trainer(), form, 4 * hardware.size)).abs().max().item()
            if said or not gap < 1e-9:
                problems[form] = gap, said
        return problems

    assert hardware.run(work, timeout_s=340) == [{}] * hardware.size
