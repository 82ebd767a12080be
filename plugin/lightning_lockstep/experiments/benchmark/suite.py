"""Which contenders meet in which comparison."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_lockstep.experiments.benchmark import all_reduce
from lightning_lockstep.experiments.benchmark.balance import Dividing, PaddedText
from lightning_lockstep.experiments.benchmark.contenders import Contender, Forked, UnderMpiexec
from lightning_lockstep.experiments.benchmark.data import FirstStep, HoldPredictions, Predict
from lightning_lockstep.experiments.benchmark.hosts import Host, NoHosts, two_hosts
from lightning_lockstep.experiments.benchmark.network import NetworkTraining
from lightning_lockstep.experiments.benchmark.race import Race, run_races
from lightning_lockstep.experiments.benchmark.training import PEERS, Training

SIZES_BYTES = {"1 KiB": 1 << 10, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "16 MiB": 1 << 24, "64 MiB": 1 << 26}
_GROWTH = {"ten times the parameters": ("mlp", "mlp_10x"), "2,000 small tensors": ("tensors_200", "tensors_2000")}
DELAY_MS = 5
BETWEEN_HOSTS = f"two hosts {DELAY_MS} ms apart, small"
_DATA_CALLS = {
    **{f"first step of {size:,} samples": (FirstStep, size) for size in (2_000_000, 20_000_000)},
    **{f"predict {size:,} samples with a DistributedSampler": (Predict, size) for size in (200_000, 2_000_000)},
    "195 MB of predictions": (HoldPredictions, 195_000_000),
}
_PADDED_STEPS = 24
_DIVIDED_RANKS = 512
ALL_PEERS = (*PEERS, "gloo", "nccl", "mpi", "rebalance")

Races = Iterator[tuple[str, Race]]


@dataclass(frozen=True)
class Suite:
    """Each public method is a part that `--only` can name, and yields its races by title."""

    workloads: Sequence[str]
    optimizers: Sequence[str]
    peers: Sequence[str]
    rounds: int
    turn_s: float
    ranks: int
    cores: int
    device_type: str

    def steps(self) -> Races:
        for workload in self.workloads:
            for optimizer in self.optimizers:
                fused = optimizer == "fused"
                entries = {peer: self._training(peer, workload, fused=fused) for peer in self._among(*PEERS)}
                yield f"{workload}, {optimizer} AdamW", self._race(entries)

    def unused(self) -> Races:
        entries = {
            "all used": self._training("lockstep", "mlp"),
            "with an unused layer": self._training("lockstep", "mlp_unused"),
        }
        yield "unused parameters", self._precise_race(entries)

    def guards(self) -> Races:
        entries = {
            "guards off": self._training("lockstep", "lenet", guarded=False),
            "guards on": self._training("lockstep", "lenet"),
        }
        yield "guards", self._precise_race(entries)

    def losses(self) -> Races:
        for workload in ("small", "deep", "lenet", "lenet_three_terms", "transformer_padded"):
            entries = {
                "by samples": self._training("lockstep", workload, records_losses=False),
                "recorded": self._training("lockstep", workload),
            }
            yield f"loss, {workload}", self._precise_race(entries)

    def growth(self) -> Races:
        for title, pair in _GROWTH.items():
            peers = self._among("lockstep", "ddp")
            entries = {f"{peer} on {workload}": self._training(peer, workload) for peer in peers for workload in pair}
            yield title, self._race(entries, (self.rounds + 1) // 2)

    def compiled(self) -> Races:
        peers = self._among("lockstep", "ddp", "bare")
        yield "mlp, compiled", self._race({peer: self._training(peer, "mlp", compiled=True) for peer in peers})

    def all_reduce(self) -> Races:
        sizes = list(SIZES_BYTES.values())
        starters: dict[str, Callable[[], Contender]] = {
            peer: self._forked(all_reduce.AllReduce(peer, sizes, self.device_type), self.ranks)
            for peer in self._among("lockstep", "nccl" if self.device_type == "cuda" else "gloo")
        }
        if "mpi" in self.peers and self.device_type == "cpu" and (mpiexec := find_mpiexec()):
            starters["mpi"] = partial(UnderMpiexec, mpiexec, all_reduce.__name__, self.ranks, *map(str, sizes))
        races = run_races(starters, self.rounds, self.turn_s / 3, series=len(sizes))
        yield from zip((f"all-reduce, {size}" for size in SIZES_BYTES), races, strict=True)

    def network(self) -> Races:
        for workload in ("small", "deep", "wide"):
            yield f"network, {workload}", self._network_race(workload)
        try:
            with two_hosts(DELAY_MS / 1e3) as hosts:
                race = self._network_race("small", hosts)
        except NoHosts as error:
            race = Race(skipped_because=str(error))
        yield BETWEEN_HOSTS, race

    def data(self) -> Races:
        for title, (calls, size) in _DATA_CALLS.items():
            peers = self._among("lockstep", "ddp")
            starters = {peer: self._forked(calls(peer, self.ranks, size), self.ranks) for peer in peers}
            yield title, run_races(starters, max(1, self.rounds // 2), self.turn_s)[0]

    def balance(self) -> Races:
        peers = ["balanced", *self._among("lockstep", "ddp", "rebalance", "single")]
        processes = {peer: 1 if peer == "single" else self.ranks for peer in peers}
        starters = {peer: self._forked(PaddedText(peer, self.ranks, _PADDED_STEPS), processes[peer]) for peer in peers}
        yield "padded text", run_races(starters, self.rounds, self.turn_s)[0]
        starters = {cost: self._forked(Dividing(cost, 1, _DIVIDED_RANKS), 1) for cost in ("padded", "sum")}
        yield f"dividing a batch for {_DIVIDED_RANKS} ranks", run_races(starters, self.rounds, self.turn_s)[0]

    def _network_race(self, workload: str, hosts: tuple[Host, ...] = ()) -> Race:
        """Always on the CPU, since NCCL would go around the network on one machine."""
        ranks = len(hosts) or self.ranks
        peers = self._among("lockstep", "ddp", "tuned")
        return self._race({peer: NetworkTraining(peer, workload, ranks, "cpu", hosts=hosts) for peer in peers})

    def _among(self, *peers: str) -> list[str]:
        return [peer for peer in peers if peer in self.peers]

    def _training(self, peer: str, workload: str, **options: Any) -> Training:
        return Training(peer, workload, self.ranks, self.device_type, **options)

    def _forked(self, work: Any, processes: int) -> Callable[[], Contender]:
        return partial(Forked, work, processes, max(1, self.cores // processes))

    def _race(self, entries: Mapping[str, Training], rounds: int | None = None) -> Race:
        starters = {name: self._forked(training, training.processes) for name, training in entries.items()}
        return run_races(starters, rounds or self.rounds, self.turn_s)[0]

    def _precise_race(self, entries: Mapping[str, Training]) -> Race:
        """A race that can show a gap of a few percent.

        Two sets of identical processes can differ by that much, so several sets are started, and their rounds pooled.
        """
        starters = {name: self._forked(training, training.processes) for name, training in entries.items()}
        pooled = Race()
        for _ in range((self.rounds + 1) // 2):
            (race,) = run_races(starters, 2 * self.rounds, self.turn_s / 2)
            if race.failed:
                return race
            pooled.facts = race.facts
            for name, seconds in race.seconds.items():
                pooled.seconds.setdefault(name, []).extend(seconds)
        return pooled


PARTS = ("steps", "unused", "guards", "losses", "growth", "compiled", "all_reduce", "network", "data", "balance")


def find_mpiexec() -> str | None:
    """The `mpich` wheel puts it beside the interpreter, which need not be on PATH."""
    return shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")


def missing_peers() -> dict[str, str]:
    """The peers that cannot run here, each with what it takes."""
    missing = {}
    if not find_spec("accelerate"):
        missing["accelerate"] = "pip install accelerate"
    if not (find_spec("mpi4py") and find_mpiexec()):
        missing["mpi"] = "pip install mpi4py mpich"
    if not find_spec("transformers"):
        missing["rebalance"] = "pip install transformers"
    return missing
