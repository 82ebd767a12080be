"""A recurrent model, and torch's own recipe for training it with a parameter server."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.distributed import rpc
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_lockstep.job import interfaces

LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Size:
    """The embedding has `rows`, of which the data uses the first `words`."""

    rows: int
    words: int
    width: int
    batch: int
    context: int

    def loader(self) -> DataLoader:
        tokens = torch.randint(self.words, (64 * self.batch, self.context + 1), generator=torch.Generator())
        return DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), self.batch)


class Model(pl.LightningModule):
    def __init__(self, size: Size, table_device: str = "cpu") -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.rows, size.width, device=table_device)
        self.lstm = nn.LSTM(size.width, size.width, batch_first=True)
        self.decoder = nn.Linear(size.width, size.words)
        self.step_done: Callable[[], bool] = lambda: True

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return _loss(self.embedding, self.lstm, self.decoder, batch)

    def on_train_batch_end(self, *_: Any) -> None:
        if not self.step_done():
            self.trainer.should_stop = True

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=LEARNING_RATE)


def _loss(
    embedding: Callable[..., Any], lstm: nn.Module, decoder: Callable[..., Any], batch: Sequence[Tensor]
) -> Tensor:
    scores = decoder(lstm(embedding(batch[0]))[0])
    return functional.cross_entropy(scores.flatten(0, 1), batch[1].flatten())


def plain_loop(
    model: Model, batches: Iterable[Sequence[Tensor]], step_done: Callable[[], bool], **rpc_options: Any
) -> dict[str, Tensor] | None:
    """Torch's own recipe, as rank 0 and a server as rank 1. Rank 0 gets the trained weights."""
    from torch.distributed.optim import DistributedOptimizer

    loopback = interfaces.loopback()
    os.environ.update(TP_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback)
    rank = int(os.environ["RANK"])
    weights = None
    options = rpc.TensorPipeRpcBackendOptions(**rpc_options)
    rpc.init_rpc(("trainer", "server")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        remote = {name: rpc.remote("server", _trainable, (getattr(model, name),)) for name in ("embedding", "decoder")}
        references = [rpc.RRef(parameter) for parameter in model.lstm.parameters()]
        for module in remote.values():
            references += rpc.rpc_sync("server", _parameter_references, (module,))
        optimizer = DistributedOptimizer(torch.optim.Adam, references, lr=LEARNING_RATE)
        embedding, decoder = (partial(_call, module) for module in remote.values())
        for batch in batches:
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [_loss(embedding, model.lstm, decoder, batch)])
                optimizer.step(context)
            if not step_done():
                break
        for name, module in remote.items():
            getattr(model, name).load_state_dict(module.to_here().state_dict())
        weights = model.state_dict()
    rpc.shutdown()
    return weights


def _trainable(module: nn.Module) -> nn.Module:
    return module.requires_grad_()


def _parameter_references(module: Any) -> list[Any]:
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]


def _call(module: Any, inputs: Tensor) -> Tensor:
    return rpc.rpc_sync("server", _forward, (module, inputs))


def _forward(module: Any, inputs: Tensor) -> Tensor:
    return module.local_value()(inputs)
