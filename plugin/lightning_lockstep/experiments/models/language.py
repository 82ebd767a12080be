"""An LSTM language model whose two vocabulary-sized tables can live on a parameter server."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.data.lines import PADDING_LABEL


class LanguageModel(LightningModule):
    """Predicts each next token of (tokens, next tokens) batches.

    The modules named in `tables` begin on the meta device and get their weights in the process that computes with them,
    so a trainer never allocates one that is remote.
    """

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 128,
        layers: int = 1,
        lr: float = 1e-2,
        tables: Sequence[str] = ("embedding", "decoder"),
    ):
        super().__init__()
        if unknown := set(tables) - {"embedding", "decoder"}:
            raise ConfigurationError(f"model.tables names {sorted(unknown)}. The tables are embedding and decoder.")
        self.lr = lr
        self._remote: Sequence[str] = ()
        self.embedding = _Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.decoder = _Decoder(vocabulary, width)
        self._fill_tables(but=tables)

    def setup(self, stage: str) -> None:
        self._remote = getattr(self.trainer.strategy, "remote", ())

    def configure_model(self) -> None:
        """Give the tables that stay local their weights. `load_from_checkpoint` calls this too, without a Trainer."""
        self._fill_tables(but=self._remote)

    def forward(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, which is 0 for padding, and the guess at the token after it."""
        states, _ = self.lstm(self.embedding(tokens))
        return self.decoder(states, labels)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        tokens, labels = batch
        losses, _ = self(tokens, labels)
        loss = losses.sum() / (labels != PADDING_LABEL).sum()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        tokens, labels = batch
        losses, guesses = self(tokens, labels)
        count = (labels != PADDING_LABEL).sum()
        figures = {"test_loss": losses.sum() / count, "test_accuracy": (guesses == labels).sum() / count}
        self.log_dict(figures, sync_dist=True, batch_size=int(count))

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def _fill_tables(self, but: Sequence[str]) -> None:
        for name, table in (("embedding", self.embedding), ("decoder", self.decoder)):
            if name not in but and table.weight.is_meta:
                table.to_empty(device="cpu").reset_parameters()


class _Table(nn.Module):
    """A row for each word. It has a seed of its own, so it starts the same in whichever process it is filled."""

    def __init__(self, vocabulary: int, width: int, spread: float):
        super().__init__()
        self.seed = int(torch.randint(2**31, ()))
        self.spread = spread
        self.weight = nn.Parameter(torch.empty(vocabulary, width, device="meta"))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.spread, generator=torch.Generator().manual_seed(self.seed))


class _Embedding(_Table):
    def __init__(self, vocabulary: int, width: int):
        super().__init__(vocabulary, width, spread=1.0)

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight)


class _Decoder(_Table):
    """It takes the labels too, so that the scores, one for each word and token, never leave its process."""

    def __init__(self, vocabulary: int, width: int):
        super().__init__(vocabulary, width, spread=width**-0.5)

    def forward(self, states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        scores = functional.linear(states, self.weight)
        losses = functional.cross_entropy(scores.flatten(0, -2), labels.flatten(), reduction="none")
        return losses.view_as(labels), scores.argmax(dim=-1)
