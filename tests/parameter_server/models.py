"""A small recurrent model and its oracles, importable by the server."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_lockstep import ParameterServerStrategy

WORDS = 13


class Rnn(pl.LightningModule):
    def __init__(self, words=WORDS, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(words, 6, sparse=sparse)
        self.lstm = nn.LSTM(6, 6, batch_first=True)
        self.decoder = nn.Linear(6, WORDS)
        self.build()

    def build(self):
        pass

    def forward(self, tokens):
        return self.decoder(self.lstm(self.embedding(tokens))[0])

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        matrices = [p for p in self.parameters() if p.ndim > 1]
        vectors = [p for p in self.parameters() if p.ndim <= 1]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups, lr=0.05, weight_decay=0.1, eps=1e-4)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def loader(batch_size=4, samples=11):
    starts = torch.arange(samples).unsqueeze(1) * 5 + torch.arange(4)
    return DataLoader(TensorDataset(starts % WORDS, (starts + 1) % WORDS), batch_size=batch_size)


def alone(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**{"accelerator": "cpu", "devices": 1, "max_epochs": 2, **quiet, **options})


def served(remote=("embedding", "decoder"), strategy=None, **options):
    return alone(strategy=ParameterServerStrategy(remote, **(strategy or {})), **options)
