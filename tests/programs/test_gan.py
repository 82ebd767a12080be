"""A GAN in the style of Lightning's tutorial. The noise comes with the data, so that one process can be the oracle."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.ranks import run_ranks
from tests.toys import assert_all_equal, trainer


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        layers = nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.LeakyReLU(inplace=True), nn.Linear(8, 16), nn.Tanh()
        self.generator = nn.Sequential(*layers, nn.Unflatten(1, (1, 4, 4)))
        self.discriminator = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.LeakyReLU(), nn.Linear(8, 1))

    def judge(self, images, are_real):
        logits = self.discriminator(images)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, are_real))

    def descend(self, optimizer, name, loss):
        self.log(name, loss)
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def training_step(self, batch):
        (images, noise), (for_generator, for_discriminator) = batch, self.optimizers()
        self.toggle_optimizer(for_generator)
        fakes = self.generator(noise)
        self.logger.experiment.add_images("fakes", fakes, self.global_step)
        self.descend(for_generator, "generator", self.judge(fakes, 1))
        self.toggle_optimizer(for_discriminator)
        self.descend(for_discriminator, "discriminator", self.judge(images, 1) + self.judge(fakes.detach(), 0))

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01, (0.5, 0.999)) for part in self.children()]


def program(folder, batch_size, strategy, **options):
    torch.manual_seed(0)
    model, data = GAN().double(), TensorDataset(torch.rand(11, 1, 4, 4).double(), torch.randn(11, 3).double())
    run = trainer(strategy, max_epochs=2, logger=TensorBoardLogger(folder), **options)
    run.fit(model, DataLoader(data, batch_size, shuffle=True))
    state = torch.cat([value.double().flatten() for value in model.state_dict().values()])
    return state, {name: value.item() for name, value in run.callback_metrics.items()}


def test_weights_statistics_and_losses_equal_one_process_s(tmp_path):
    by_rank = run_ranks(lambda: program(tmp_path / "ranks", 2, "lockstep", sync_batchnorm=True))
    state, losses = program(tmp_path / "alone", 4, "auto")
    assert_all_equal([theirs for theirs, _ in by_rank], state, 1e-8)
    assert [theirs for _, theirs in by_rank] == [pytest.approx(losses)] * 2
    (events,) = (tmp_path / "ranks").rglob("events.*")
    assert len(EventAccumulator(str(events), {"images": 0}).Reload().Images("fakes")) == 6
