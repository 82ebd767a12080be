"""What the part `balance` runs: a small language model on padded sequences, and the division of a batch by itself."""

import os
import random
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_lockstep.data.division import Division, divide
from lightning_lockstep.experiments.benchmark.data import Calls
from lightning_lockstep.strategies.lockstep import LockstepStrategy

BATCH_PER_RANK = 8
_WORDS = 1024
_WIDTH = 128
_WARM_UP_STEPS = 2


def text_lengths(count: int) -> list[int]:
    """Log-normal within 8 to 512 tokens, with a median of 74."""
    chance = random.Random(0)
    return [max(8, min(512, int(chance.lognormvariate(4.3, 1)))) for _ in range(count)]


def padded_work_saved(ranks: int, batches: int = 200) -> float:
    """The fraction by which balancing lowers the tokens of the rank that has most, padding included."""
    plain = Division.plain([BATCH_PER_RANK] * ranks).owners

    def most_tokens(lengths: np.ndarray, owners: np.ndarray) -> float:
        return max(len(own) * own.max() for own in (lengths[owners == rank] for rank in range(ranks)))

    before = after = 0.0
    for lengths in np.array(text_lengths(batches * len(plain)), float).reshape(batches, -1):
        owners = divide(lengths[None], [BATCH_PER_RANK] * ranks, "padded")
        before += most_tokens(lengths, plain)
        after += most_tokens(lengths, plain if owners is None else owners)
    return 1 - after / before


class PaddedText(Calls):
    """The mean step of a fit of `size` steps. Every peer has the same global batches, since their work varies much."""

    warm_up_size = _WARM_UP_STEPS + 1

    def measure(self, size: int) -> tuple[float, dict[str, Any]]:
        torch.manual_seed(0)
        lengths = text_lengths(size * BATCH_PER_RANK * self.ranks)
        rows: Any = [torch.randint(_WORDS, (length,)) for length in lengths]
        strategy: Any = {"rebalance": "ddp", "single": "auto"}.get(self.peer, self.peer)
        if self.peer == "balanced":
            strategy = LockstepStrategy(balance_by=lambda _: lengths)
        devices = 1 if self.peer == "single" else self.ranks
        splits = self.peer in ("balanced", "lockstep")
        trainer = self._trainer(strategy=strategy, devices=devices, use_distributed_sampler=splits)
        task = _Task()

        loader = partial(DataLoader, rows, collate_fn=_collate)
        if self.peer in ("ddp", "rebalance"):
            trainer.fit(task, loader(batch_sampler=self._own_batches(lengths)))
        else:
            trainer.fit(task, loader(batch_size=BATCH_PER_RANK * self.ranks // devices))
        return (task.ended - task.started) / (size - _WARM_UP_STEPS), {}

    def _own_batches(self, lengths: list[int]) -> list[list[int]]:
        rank = int(os.environ["RANK"])
        size = BATCH_PER_RANK * self.ranks
        if self.peer == "ddp":
            return [list(range(start + rank, start + size, self.ranks)) for start in range(0, len(lengths), size)]
        from transformers.trainer_pt_utils import BatchRebalanceSampler

        return list(BatchRebalanceSampler(lengths, size, self.ranks, 1, shuffle=False, rank=rank))


class Dividing(Calls):
    """Dividing one global batch among `size` ranks, where `peer` is the `batch_cost`."""

    warm_up_size = 2

    def measure(self, size: int) -> tuple[float, dict[str, Any]]:
        lengths = next(_global_batches(size))
        started = time.perf_counter()
        divide(lengths, [BATCH_PER_RANK] * size, self.peer)
        return time.perf_counter() - started, {}


@cache
def _global_batches(ranks: int) -> Iterator[np.ndarray]:
    """The lengths of 16 batches in turn. Drawing them takes much longer than dividing them."""
    return cycle(np.array(text_lengths(16 * BATCH_PER_RANK * ranks), float).reshape(16, 1, -1))


class _Task(pl.LightningModule):
    started: float
    ended: float

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0.0, batch_first=True)
        self.embedding = nn.Embedding(_WORDS, _WIDTH)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(_WIDTH, _WORDS)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        if batch_idx == _WARM_UP_STEPS:
            self.started = time.perf_counter()
        inputs, labels = batch
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1])
        scores = self.head(self.body(self.embedding(inputs), mask=mask, is_causal=True))
        return nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten())

    def on_train_batch_end(self, *_: Any) -> None:
        self.ended = time.perf_counter()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.5)


def _collate(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return tokens[:, :-1].clamp(min=0), tokens[:, 1:]
