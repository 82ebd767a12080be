"""Token sequences of unequal length, which each batch pads to its own longest."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

PADDING_LABEL = -100  # which `cross_entropy` ignores by default


class Lines(Dataset[tuple[Tensor, Tensor]]):
    """Each line as (tokens, next tokens). A line of more than `context` such pairs becomes several samples.

    `lengths` has each sample's number of tokens, for `balance_by="lengths"`.
    """

    def __init__(self, lines: Sequence[Sequence[int]], context: int) -> None:
        # The pieces of a line overlap by one token, which is the last label of one and the first input of the next.
        pieces = [line[start : start + context + 1] for line in lines for start in range(0, len(line) - 1, context)]
        self.lengths = [len(piece) - 1 for piece in pieces]
        # One tensor for all, since thousands of small ones are slow to send to another process.
        self._tokens = torch.tensor([token for piece in pieces for token in piece], dtype=torch.int64)
        self._starts = [0, *accumulate(map(len, pieces))]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        piece = self._tokens[self._starts[index] : self._starts[index + 1]]
        return piece[:-1], piece[1:]


def pad(samples: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Pad on the right, where a model that predicts the next token never looks."""
    inputs = pad_sequence([tokens for tokens, _ in samples], batch_first=True)
    labels = pad_sequence([labels for _, labels in samples], batch_first=True, padding_value=PADDING_LABEL)
    return inputs, labels
