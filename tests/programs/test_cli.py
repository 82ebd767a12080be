"""A LightningCLI app with the usual callbacks, against the same app in one process at twice the batch size."""

import json

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from tests.ranks import run_ranks
from tests.toys import LIGHTNING, assert_all_equal

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")

CALLBACKS = [
    {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", "patience": 4}},
    {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val_loss"}},
    {"class_path": "StochasticWeightAveraging", "init_args": {"swa_lrs": 0.01, "swa_epoch_start": 2}},
]
BY_NAME = ["--trainer.strategy=lockstep", "--trainer.devices=2", "--data.batch_size=4"]
BY_CLASS = [
    "--trainer.strategy=lightning_lockstep.LockstepStrategy",
    "--trainer.strategy.init_args.split_batches=true",
    "--trainer.devices=2",
]


class Blobs(L.LightningDataModule):
    def __init__(self, batch_size: int = 8, own_generator: bool = False):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(57, 5, generator=generator)
        self.parts = random_split(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), [35, 9, 13], generator)
        self.generator = generator if self.hparams.own_generator else None

    def train_dataloader(self):
        return DataLoader(self.parts[0], self.hparams.batch_size, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(self.parts[1], self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.parts[2], self.hparams.batch_size)


class Net(L.LightningModule):
    def __init__(self, lr: float = 1e-3, norm: bool = False):
        super().__init__()
        self.save_hyperparameters()
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(5, 8, bias=False), middle, nn.Tanh(), nn.Linear(8, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_accuracy": self.accuracy})

    def test_step(self, batch):
        self.log("test_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class EveryOtherEpoch(LearningRateFinder):
    """The pattern of Lightning's manual for fine-tuning."""

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch % 2 == 0:
            self.lr_find(trainer, module)


def app(folder, arguments, tune=False, finder=None, steps=17):
    finders = [{"class_path": finder, "init_args": {"num_training_steps": steps}}] if finder else []
    common = [
        f"--trainer.default_root_dir={folder}",
        f"--trainer.callbacks={json.dumps(CALLBACKS + finders)}",
        "--trainer.accelerator=cpu",
        "--trainer.max_epochs=4",
        "--trainer.precision=64-true",
        "--trainer.log_every_n_steps=2",
        "--trainer.enable_progress_bar=false",
    ]
    cli = LightningCLI(Net, Blobs, run=False, seed_everything_default=3, args=[*common, *arguments])
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    curve = Tuner(trainer).lr_find(model, datamodule=data, num_training=steps).results["loss"] if tune else []
    drawn = torch.rand(()).item()
    trainer.fit(model, datamodule=data)
    state = torch.cat([value.double().flatten() for value in model.state_dict().values()])
    figures = {name: value.item() for name, value in trainer.callback_metrics.items()}
    figures |= {"lr": model.hparams.lr, "steps": trainer.global_step, "drawn": drawn, **dict(enumerate(curve))}
    (tested,) = trainer.test(datamodule=data, ckpt_path="best", verbose=False)
    return state, figures | tested


def assert_same(by_rank, alone):
    assert_all_equal([state for state, _ in by_rank], alone[0], 1e-8)
    for _, figures in by_rank:
        assert figures == pytest.approx(alone[1])


FINDER_KEEPS_VALIDATION = pytest.mark.skipif(LIGHTNING < (2, 6), reason="on 2.5.0 it fails in one process too")


@pytest.mark.parametrize(
    ("ours", "both", "options"),
    [
        ([*BY_NAME, "--trainer.sync_batchnorm=true"], ["--model.norm=true"], {"tune": True}),
        pytest.param(BY_CLASS, [], {"finder": "LearningRateFinder"}, marks=FINDER_KEEPS_VALIDATION),
        (BY_NAME, ["--data.own_generator=true"], {"tune": True, "steps": 20}),
        (BY_NAME, [], {"finder": f"{__name__}.EveryOtherEpoch"}),
    ],
    ids=["tuner", "finder", "own generator", "finder in mid-run"],
)
def test_the_app_ends_where_one_process_does(tmp_path, ours, both, options):
    by_rank = run_ranks(lambda: app(tmp_path / "ranks", ours + both, **options))
    assert_same(by_rank, app(tmp_path / "alone", ["--trainer.devices=1", *both], **options))
    (version,) = (tmp_path / "ranks").glob("*/*")
    assert (version / "config.yaml").exists() and list(version.glob("events.*"))


def test_with_ranks_that_are_started_for_each_call(tmp_path):
    ours = app(tmp_path / "ranks", BY_NAME, tune=True)
    assert_same([ours], app(tmp_path / "alone", ["--trainer.devices=1"], tune=True))
