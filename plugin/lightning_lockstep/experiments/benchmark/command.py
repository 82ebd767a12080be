"""The benchmark's command line."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from lightning_lockstep.experiments.benchmark import report
from lightning_lockstep.experiments.benchmark.balance import padded_work_saved
from lightning_lockstep.experiments.benchmark.race import Race
from lightning_lockstep.experiments.benchmark.suite import ALL_PEERS, PARTS, Suite, missing_peers
from lightning_lockstep.experiments.benchmark.workloads import MAIN_WORKLOADS, WORKLOADS


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a contender failed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    gpus = torch.cuda.device_count()
    device_type = options.device or ("cuda" if gpus >= options.ranks else "cpu")
    if options.ranks < 2:
        parser.error(f"--ranks {options.ranks} leaves nothing to compare. Give 2 or more.")
    if device_type == "cuda" and gpus < options.ranks:
        parser.error(f"{options.ranks} ranks need as many GPUs, and there are {gpus}. Pass --device cpu.")
    if options.out:
        try:
            options.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--out {options.out} cannot be used as a folder: {error}")

    missing = {peer: fix for peer, fix in missing_peers().items() if peer in options.peers}
    suite = Suite(
        workloads=options.workloads,
        optimizers=options.optimizers,
        peers=[peer for peer in dict.fromkeys(["lockstep", *options.peers]) if peer not in missing],
        rounds=options.rounds,
        turn_s=options.turn_s,
        ranks=options.ranks,
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        device_type=device_type,
    )
    blocks: list[str] = []
    races: dict[str, Race] = {}

    def show(block: str) -> None:
        blocks.append(block)
        print(block, end="\n\n", flush=True)
        if options.out:  # after every race, so that an interrupted run leaves what it has
            (options.out / "benchmark.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
            (options.out / "benchmark.json").write_text(json.dumps(report.as_json(suite, races, missing), indent=1))

    show(f"{report.hardware(suite)} Medians of interleaved rounds, with their quartiles.")
    for peer, fix in missing.items():
        show(f"`{peer}` is left out, since it is not installed: `{fix}`.")
    for part in options.only:
        for title, race in getattr(suite, part)():
            races[title] = race
            show(report.race_table(title, race))
    if "balance" in options.only:
        saved = ", ".join(f"{padded_work_saved(ranks):.0%} at {ranks} ranks" for ranks in (2, 8, 64))
        show(f"Computed, and not timed: balancing saves the busiest rank's padded tokens by {saved}.")
    return int(any(race.failed for race in races.values()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m {__package__}", description="Time Lockstep against its peers, in interleaved rounds."
    )

    def add_list(flag: str, known: Sequence[str], default: Sequence[str], what: str) -> None:
        parser.add_argument(flag, type=_names(known), default=default, help=f"{what}, with commas: {', '.join(known)}")

    add_list("--only", PARTS, PARTS, "the parts to run")
    add_list("--workloads", list(WORKLOADS), MAIN_WORKLOADS, "the models of the part 'steps'")
    add_list("--optimizers", ("plain", "fused"), ("plain", "fused"), "the kinds of AdamW of the part 'steps'")
    add_list("--peers", ALL_PEERS, ALL_PEERS, "who runs beside Lockstep")
    parser.add_argument("--rounds", type=_positive(int), default=7, help="turns that each contender takes (7)")
    parser.add_argument("--turn-s", type=_positive(float), default=0.3, help="seconds that a turn aims at (0.3)")
    parser.add_argument("--ranks", type=int, default=2, help="ranks, among which the cores are divided (2)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default cuda if every rank can have a GPU")
    parser.add_argument("--out", type=Path, help="a folder for benchmark.md and benchmark.json")
    return parser


def _names(known: Sequence[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"'{unknown[0]}' is not one of {', '.join(known)}")
        return chosen

    return names


def _positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number
