"""The parameter server against a plain DistributedOptimizer loop, and a trainer's memory against the table's size.

Run it with `python -m lightning_lockstep.experiments.benchmark.parameter_server`. Each contender is one trainer and
one server, with one thread each.
"""

import argparse
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import psutil
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_lockstep.experiments.benchmark import report
from lightning_lockstep.experiments.benchmark.contenders import Forked
from lightning_lockstep.experiments.benchmark.race import run_races
from lightning_lockstep.experiments.benchmark.rpc_loop import Model, Size, plain_loop
from lightning_lockstep.experiments.benchmark.turns import Turns
from lightning_lockstep.strategies.parameter_server import ParameterServerStrategy

SIZES = {
    "LSTM, 1,000 words of width 32": Size(1000, 1000, 32, 8, 16),
    "LSTM, 4,000 words of width 64": Size(4000, 4000, 64, 16, 32),
    "LSTM, 10,000 words of width 128": Size(10_000, 10_000, 128, 16, 32),
    "LSTM, 200,000 rows of width 64": Size(200_000, 1000, 64, 16, 32),
}
TABLE_ROWS = (2**14, 2**18, 2**20)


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
        options = {"_transports": ["uv"], "_channels": ["basic"]} if peer == "tuned" else {}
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
                for member in [process, *process.children(recursive=True)]:
                    action(member)


def _memory_rank(size: Size, controller: Connection) -> None:
    """Fit with Adam and write a checkpoint, and resume from that. The weights come back each time, as always."""
    own_bytes = [0]
    threading.Thread(target=_note_peak_own_bytes, args=(own_bytes,), daemon=True).start()
    _trainer(max_steps=2).fit(Model(size, table_device="meta"), size.loader())
    (saved,) = Path("checkpoints").iterdir()
    _trainer(max_steps=4).fit(Model(size, table_device="meta"), size.loader(), ckpt_path=saved)
    controller.send((own_bytes[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))


def _note_peak_own_bytes(peak: list[int]) -> None:
    """Sample the resident size without the pages of files, which the kernel can drop."""
    process = psutil.Process()
    while True:
        memory = process.memory_info()
        peak[0] = max(peak[0], memory.rss - memory.shared)
        time.sleep(0.005)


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
        print("| Remote embedding, MiB | Trainer's peak memory, MiB | With the pages of files |\n|---|---|---|")
        for rows in TABLE_ROWS:
            size = Size(rows, 1000, 128, 16, 32)
            with Forked(partial(_memory_rank, size), 1, 1) as contender:
                own_bytes, resident_bytes = contender.replies()[0]
                print(f"| {rows * size.width * 4 >> 20} | {own_bytes >> 20} | {resident_bytes >> 20} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
