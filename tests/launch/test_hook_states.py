"""Torch's communication hooks under ranks that are started anew for each call."""

import lightning as L
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.utils.data import DataLoader

from lightning_lockstep import LockstepStrategy
from tests.launch.jobs import Model, loader, trainer, unbroken_weights


class Wide(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def training_step(self, batch, index):
        return (self.layer(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_start(self):
        assert not self.trainer.strategy._ddp_comm_state.error_dict


def test_power_sgd_compresses_in_one_call_after_another():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    strategy = LockstepStrategy(ddp_comm_hook=powerSGD_hook.powerSGD_hook, ddp_comm_state=state)
    fitted, model, data = trainer(2, strategy), Wide(), torch.randn(32, 16)
    for epochs in (1, 2):
        fitted.fit_loop.max_epochs = epochs
        loss, compressed = model.training_step(data, 0), state.total_numel_after_compression
        fitted.fit(model, DataLoader(data, batch_size=4))  # replicas that differ would raise at the epoch's end
        assert model.training_step(data, 0) < loss
        assert compressed < state.total_numel_after_compression < state.total_numel_before_compression


def test_post_local_sgd_makes_its_groups_anew_for_each_call():
    state = post_localSGD_hook.PostLocalSGDState(None, None, start_localSGD_iter=1)

    class Subgroups(L.Callback):
        def setup(self, trainer, model, stage):
            state.subgroup, _ = dist.new_subgroups(2)

    hook = post_localSGD_hook.post_localSGD_hook
    strategy = LockstepStrategy(ddp_comm_hook=hook, ddp_comm_state=state, model_averaging_period=2)
    fitted = trainer(2, strategy, callbacks=Subgroups())
    fitted.fit(Model(), loader())
    fitted.fit_loop.epoch_progress.reset()
    fitted.fit(model := Model(), loader())
    torch.testing.assert_close(model.weight, unbroken_weights())
