"""The parameter server against a plain DistributedOptimizer loop, and a trainer's memory against the table's size.

Run it with `python -m lightning_lockstep.experiments.benchmark.parameter_server`. Each contender is one trainer and
one server, with one thread each.
"""

import argparse
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from multiprocessing.connection import Connection
from typing import Any

import lightning.pytorch as pl
import psutil
import torch
import torch.distributed.autograd as dist_autograd
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.distributed import rpc
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_lockstep.experiments.benchmark import report
from lightning_lockstep.experiments.benchmark.contenders import Forked
from lightning_lockstep.experiments.benchmark.race import run_races
from lightning_lockstep.experiments.benchmark.turns import Turns
from lightning_lockstep.strategies.parameter_server import ParameterServerStrategy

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


SIZES = {
    "LSTM, 1,000 words of width 32": Size(1000, 1000, 32, 8, 16),
    "LSTM, 10,000 words of width 128": Size(10_000, 10_000, 128, 16, 32),
    "LSTM, 200,000 rows of width 64": Size(200_000, 1000, 64, 16, 32),
}
TABLE_ROWS = (2**14, 2**18, 2**20)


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

    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    os.environ.update(TP_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback)
    rank, weights = int(os.environ["RANK"]), None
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


def _trainer(**options: Any) -> pl.Trainer:
    return pl.Trainer(
        accelerator="cpu",
        devices=1,
        strategy=ParameterServerStrategy(["embedding", "decoder"]),
        plugins=[LightningEnvironment()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def _race_rank(peer: str, size: Size, controller: Connection) -> None:
    model = Model(size)
    if os.environ["RANK"] == "0":
        model.step_done = Turns(controller, torch.device("cpu")).step_done
    else:
        threading.Thread(target=_sit_out, args=(controller,), daemon=True).start()
    if peer == "lockstep":
        _trainer(max_epochs=-1, enable_checkpointing=False).fit(model, size.loader())
    else:
        options = {"_transports": ["uv"], "_channels": ["cma", "basic"]} if peer == "tuned" else {}
        plain_loop(model, chain.from_iterable(repeat(size.loader())), model.step_done, **options)


def _sit_out(controller: Connection) -> None:
    """The server's answers to the race: it takes no steps of its own."""
    with suppress(EOFError, OSError):
        controller.send(0.0)
        while controller.recv():
            controller.send(0.0)
        controller.send({})


class _Paused(Forked):
    """Stopped between its turns, because TensorPipe's shared-memory transport spins while it is idle."""

    def replies(self) -> list[Any]:
        self._each(psutil.Process.resume)
        answers = super().replies()
        self._each(psutil.Process.suspend)
        return answers

    def close(self, *, patient: bool) -> None:
        self._each(psutil.Process.resume)
        super().close(patient=patient)

    def _each(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                action(process)


def _memory_rank(size: Size, controller: Connection) -> None:
    """Fit with Adam and write a checkpoint. The weights come back at the end, as always."""
    if os.environ["RANK"] != "0":
        controller.send(0)
    _trainer(max_steps=3).fit(Model(size, table_device="meta"), size.loader())
    controller.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(f"python -m {__package__}.parameter_server", description=__doc__)
    parser.add_argument("--only", choices=("speed", "memory"), help="run one part")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender takes (7)")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds {options.rounds} measures nothing. Give 1 or more.")
    names = {"lockstep": "lockstep", "plain": "`DistributedOptimizer` loop", "tuned": "the same, on our transport"}
    failed = False
    for title, size in SIZES.items() if options.only != "memory" else ():
        starters = {name: partial(_Paused, partial(_race_rank, peer, size), 2, 1) for peer, name in names.items()}
        (race,) = run_races(starters, options.rounds, turn_s=0.4)
        failed |= bool(race.failed)
        print(report.race_table(title, race), end="\n\n", flush=True)
    if options.only != "speed":
        print("| Remote embedding, MiB | Trainer's peak resident size, MiB |\n|---|---|")
        for rows in TABLE_ROWS:
            size = Size(rows, 1000, 128, 16, 32)
            with Forked(partial(_memory_rank, size), 2, 1) as contender:
                print(f"| {rows * size.width * 4 >> 20} | {contender.replies()[0] >> 20} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    # By its own name, since RPC sends functions as their module's name and theirs.
    from lightning_lockstep.experiments.benchmark import parameter_server

    sys.exit(parameter_server.main())
