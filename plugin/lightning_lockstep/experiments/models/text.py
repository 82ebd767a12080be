"""A network that maps a batch of token sequences to scores for each next token."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_lockstep.errors import ConfigurationError


class Transformer(nn.Module):
    """A causal language model: (batch, time) tokens in, (batch, time, vocabulary) out.

    The defaults are the benchmark's. There is no dropout, which would make compared runs differ.
    """

    def __init__(self, vocabulary: int = 8192, context: int = 64, width: int = 256, layers: int = 4, heads: int = 4):
        super().__init__()
        if heads < 1 or width % heads:
            raise ConfigurationError(f"A width of {width} cannot be divided among {heads} heads. Change either.")
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.body = nn.Sequential(*(_Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.embedding(tokens) + self.positions[: tokens.shape[1]]))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        # The keys' bias has no effect on attention. Adam would turn its gradient, all rounding error, into steps.
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor) -> Tensor:
        query, key, value = self.project(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)
