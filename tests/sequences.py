"""Samples of unequal length, and a model whose loss is a mean over their tokens."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.toys import Toy, features

BALANCED = {"balance_by": "lengths"}


def length_of(index):
    return 2 + (7 * index * index) % 5 + 30 * (index % 7 == 3)


class Sequences(list):
    def __init__(self, count=29, start=0):
        super().__init__(range(start, start + count))
        self.lengths = [length_of(index) for index in self]


def collate(ids):
    rows = [torch.arange(length_of(index)) + index for index in ids]
    return torch.tensor(ids), nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)


def sequences(batch_size, count=29, **options):
    return DataLoader(Sequences(count), batch_size, collate_fn=collate, **options)


class Tagger(Toy):
    def build(self):
        self.head = nn.Linear(4, 3)

    def pooled(self, batch):
        tokens = batch[1]
        states = self.hidden(tokens.flatten()).view(*tokens.shape, -1) * (tokens >= 0)[..., None]
        return states.sum(1) / (tokens >= 0).sum(1, keepdim=True)

    def loss(self, batch):
        tokens = batch[1].flatten()
        scores = self.head(self.body(features(tokens)).tanh())
        return nn.functional.cross_entropy(scores, torch.where(tokens < 0, tokens, tokens % 3))

    def training_step(self, batch, index):
        self.seen.append(batch[0].tolist())
        self.log("train", loss := self.loss(batch), on_step=False, on_epoch=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch, index):
        self.log("validation", self.loss(batch), batch_size=len(batch[0]))

    def predict_step(self, batch, index):
        return {"ids": batch[0], "pooled": self.pooled(batch)}
