"""The project's speed and memory targets, and whether the races met them. They are set for 2 ranks on 2 cores."""

from collections.abc import Iterator, Mapping
from statistics import mean
from typing import NamedTuple

from lightning_lockstep.experiments.benchmark.data import HoldPredictions
from lightning_lockstep.experiments.benchmark.race import Race, Spread
from lightning_lockstep.experiments.benchmark.suite import (
    BETWEEN_HOSTS,
    DATA_CALLS,
    GROWTH,
    LOSSES,
    MANY_TENSORS,
    OVER_LOOPBACK,
)
from lightning_lockstep.experiments.benchmark.training import PEERS
from lightning_lockstep.experiments.benchmark.workloads import MAIN_WORKLOADS

NAMES = {
    **PEERS,
    "mpi": "MPI",
    "balanced": "Lockstep with `balance_by`",
    "rebalance": "`ddp` with `BatchRebalanceSampler`",
}
_STEP_RACES = [f"{workload}, {optimizer} AdamW" for workload in MAIN_WORKLOADS for optimizer in ("plain", "fused")]
_SPEED_UPS = [
    ("mlp, plain AdamW", "ddp", 2.0),
    ("mlp, plain AdamW", "tuned", 1.5),
    ("mlp, plain AdamW", "tuned", 1.8),
    ("mlp, fused AdamW", "tuned", 1.6),
    ("lenet, plain AdamW", "ddp", 1.3),
    ("lenet, fused AdamW", "ddp", 1.3),
    ("transformer, plain AdamW", "ddp", 1.25),
    ("transformer, fused AdamW", "ddp", 1.25),
    *((title, peer, 1.0) for title in _STEP_RACES for peer in ("bare", "accelerate")),
    ("all-reduce, 16 MiB", "gloo", 5.0),
    ("all-reduce, 16 MiB", "mpi", 1.0),
    (OVER_LOOPBACK["small"], "ddp", 1.1),
    (OVER_LOOPBACK["deep"], "ddp", 1.1),
    (OVER_LOOPBACK["wide"], "tuned", 1.0),
    (BETWEEN_HOSTS, "ddp", 1.3),
]
_MOST_COLLECTIVES = {OVER_LOOPBACK["small"]: 3, OVER_LOOPBACK["deep"]: 3}
_MOST_DATA_COST = 1.5
_OVERHEADS = [
    ("unused parameters", "with an unused layer", "all used", 2),
    ("guards", "guards on", "guards off", 3),
    (LOSSES["lenet"], "recorded", "by samples", 2),
]


class Verdict(NamedTuple):
    """`met` is None if a contender did not run. `narrowly` says that the target lies between the quartiles."""

    work: str
    target: str
    measured: str
    met: bool | None
    narrowly: bool = False


def judge(races: Mapping[str, Race]) -> list[Verdict]:
    """A verdict on every target whose race was run."""
    judges = (
        _speed_ups,
        _collectives,
        _gradient_copies,
        _overheads,
        _optimizer_state,
        _growth,
        _many_tensors,
        _data_calls,
    )
    return [verdict for verdicts in judges for verdict in verdicts(races)]


def times(ratio: Spread) -> str:
    return f"{ratio.median:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"


def _speed_ups(races: Mapping[str, Race]) -> Iterator[Verdict]:
    for title, peer, least in _SPEED_UPS:
        name = NAMES.get(peer, peer)
        target = f"ahead of {name}" if least == 1 else f"{least}x {name}"
        if title in races and {peer, "lockstep"} <= races[title].seconds.keys():
            ratio = races[title].ratio(peer, "lockstep")
            yield Verdict(title, target, times(ratio), ratio.median >= least, ratio.low < least < ratio.high)
        elif title in races:
            yield Verdict(title, target, "", None)


def collectives_per_step(race: Race, contender: str) -> float | None:
    """The most of any rank."""
    counts = [rank.get("collectives_per_step") for rank in race.facts.get(contender, [{}])]
    return None if None in counts else round(max(count or 0 for count in counts), 2)


def _collectives(races: Mapping[str, Race]) -> Iterator[Verdict]:
    for title, most in _MOST_COLLECTIVES.items():
        if title in races:
            count, target = collectives_per_step(races[title], "lockstep"), f"{most} collectives a step"
            yield (
                Verdict(title, target, "", None)
                if count is None
                else Verdict(title, target, f"{count:g}", count <= most)
            )


def _gradient_copies(races: Mapping[str, Race]) -> Iterator[Verdict]:
    """The optimizer's state is left out, since sharding it would save as much as a second copy costs."""
    title, target = OVER_LOOPBACK["wide"], "no second copy of the gradients"
    if title not in races:
        return
    race = races[title]
    ours_mb, theirs_mb = memory_mb(race, "lockstep"), memory_mb(race, "tuned")
    if ours_mb is None or theirs_mb is None:
        yield Verdict(title, target, "", None)
        return
    ours_mb -= mean(rank["optimizer_state_bytes"] for rank in race.facts["lockstep"]) / 1e6
    theirs_mb -= mean(rank["optimizer_state_bytes"] for rank in race.facts["tuned"]) / 1e6
    copy_mb = race.facts["tuned"][0]["gradient_bytes"] / 1e6
    measured = (
        f"{ours_mb:.0f} MB against {NAMES['tuned']}'s {theirs_mb:.0f} without optimizer state; a copy is {copy_mb:.0f}"
    )
    yield Verdict(title, target, measured, ours_mb - theirs_mb < copy_mb / 2)


def _overheads(races: Mapping[str, Race]) -> Iterator[Verdict]:
    for title, burdened, free, most in _OVERHEADS:
        target = f"under {most}% of a step"
        if title in races and len(races[title].seconds) == 2:
            median, low, high = (100 * (ratio - 1) for ratio in races[title].ratio(burdened, free))
            yield Verdict(
                title, target, f"{median:+.1f}% ({low:+.1f} to {high:+.1f})", median < most, low < most < high
            )
        elif title in races:
            yield Verdict(title, target, "", None)


def _optimizer_state(races: Mapping[str, Race]) -> Iterator[Verdict]:
    for workload in MAIN_WORKLOADS:
        facts = races.get(f"{workload}, plain AdamW", Race()).facts
        if "lockstep" in facts and (peer := next((peer for peer in facts if peer != "lockstep"), None)):
            ranks = len(facts["lockstep"])
            share = max(rank["optimizer_state_bytes"] for rank in facts["lockstep"])
            share /= facts[peer][0]["optimizer_state_bytes"]
            work, measured = f"{workload}, optimizer state per rank", f"{share:.3f} of the whole"
            yield Verdict(work, f"1/{ranks}, within 5%", measured, abs(share * ranks - 1) <= 0.05)


def memory_mb(race: Race, contender: str) -> float | None:
    """The mean over the ranks."""
    held = [rank.get("memory_bytes") for rank in race.facts.get(contender, [{}])]
    return None if None in held else mean(size or 0 for size in held) / 1e6


def _time_ms(race: Race, contender: str) -> float | None:
    return 1e3 * Spread.of(race.seconds[contender]).median if contender in race.seconds else None


def _growth(races: Mapping[str, Race]) -> Iterator[Verdict]:
    """Judged by what the larger model adds. A factor would favour whoever is slower on the smaller one."""
    for title, pair in GROWTH.items():
        if title not in races:
            continue
        for quantity, unit, read in (("time", "ms", _time_ms), ("memory", "MB", memory_mb)):
            target = f"{quantity} grows no faster than under `ddp`"
            found = [read(races[title], f"{peer} on {workload}") for peer in ("lockstep", "ddp") for workload in pair]
            figures = [figure for figure in found if figure is not None]
            if len(figures) < len(found):
                yield Verdict(title, target, "", None)
                continue
            small, large, their_small, their_large = figures
            measured = (
                f"{large - small:+.0f} {unit} ({large / small:.1f}x) against "
                f"{their_large - their_small:+.0f} {unit} ({their_large / their_small:.1f}x)"
            )
            yield Verdict(title, target, measured, large - small <= their_large - their_small)


def _many_tensors(races: Mapping[str, Race]) -> Iterator[Verdict]:
    title, target, ours, theirs = (
        MANY_TENSORS,
        "no slower than `ddp`",
        "lockstep on tensors_2000",
        "ddp on tensors_2000",
    )
    if title in races and {ours, theirs} <= races[title].seconds.keys():
        ratio = races[title].ratio(theirs, ours)
        yield Verdict(title, target, times(ratio), ratio.median >= 1, ratio.low < 1 < ratio.high)
    elif title in races:
        yield Verdict(title, target, "", None)


def _data_calls(races: Mapping[str, Race]) -> Iterator[Verdict]:
    """Under `ddp` a rank holds only its own predictions, so their memory is judged by their size."""
    most = _MOST_DATA_COST
    for title, (calls, size) in DATA_CALLS.items():
        if (race := races.get(title)) is None:
            continue
        target = f"adds at most {most}x their size" if calls is HoldPredictions else f"within {most}x of `ddp`'s time"
        if calls is HoldPredictions and memory_mb(race, "lockstep") is not None:
            added = max(rank["memory_bytes"] for rank in race.facts["lockstep"])
            yield Verdict(title, target, f"{added / 1e6:,.0f} MB ({added / size:.2f}x)", added <= most * size)
        elif calls is not HoldPredictions and {"lockstep", "ddp"} <= race.seconds.keys():
            ratio = race.ratio("lockstep", "ddp")
            yield Verdict(title, target, times(ratio), ratio.median <= most, ratio.low < most < ratio.high)
        else:
            yield Verdict(title, target, "", None)
