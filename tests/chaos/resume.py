"""Stop fits at every hook, in four ways: `python -m tests.chaos.resume`. Exits with 1 if any round went wrong.

The run that resumes must have the unbroken one's weights, buffers, logged values and samples.
"""

import argparse
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.chaos.resumed_fits import RECIPES, Record, Stop, fit
from tests.ranks import run_ranks, try_ranks
from tests.toys import notices

WAYS = ("checkpoint", "SIGTERM", "exception", "kill")


def draw_stops(calls, way, draw, each):
    """So many calls of each hook. After the last batch, a signal lets the fit end and leaves no checkpoint."""
    hooks = [hook for hook in calls if not (way == "SIGTERM" and hook.endswith("on_train_end"))]
    chosen = ((hook, call) for hook in hooks for call in draw.sample(range(calls[hook]), min(each, calls[hook])))
    return [Stop(way, hook, call, draw.randrange(2)) for hook, call in chosen]


def sweep(recipe, way, seed=0, each=1, most=None, only=None):
    """Returns the number of rounds, and what went wrong in them."""
    draw = random.Random(f"{recipe} {way} {seed}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fits = partial(fit, recipe, folder, stops_first=draw.random() < 0.5)
        expected, calls = run_ranks(partial(fits, "unbroken"))[0]
        stops = [stop for stop in draw_stops(calls, way, draw, each) if only is None or only in stop.hook]
        stops = draw.sample(stops, min(most or len(stops), len(stops)))
        if way == "checkpoint":
            run_ranks(partial(fits, "saving", stops))
        elif way == "SIGTERM":
            run_ranks(lambda: [_terminate(fits, folder, stop) for stop in stops], timeout_s=600)
        else:
            for stop in stops:
                try_ranks(partial(_fail, fits, folder, stop))
        results = run_ranks(lambda: [_resume(fits, folder, stop) for stop in stops], timeout_s=600)[0]
        problems = [
            f"{recipe}, seed {seed}, {stop}: {problem}"
            for stop, result in zip(stops, results, strict=True)
            for problem in _compare(folder, stop, expected, *result)
        ]
    return len(stops), problems


def _name(stop):
    return f"{stop.hook} {stop.call}"


def _terminate(fits, folder, stop):
    with suppress(SystemExit):
        _fail(fits, folder, stop)


def _fail(fits, folder, stop):
    if stop.way == "kill":
        fits(_name(stop), [stop], rescue_dir=folder / f"{_name(stop)} rescued")
    else:
        fits(_name(stop), [stop], callbacks=[OnExceptionCheckpoint(folder, _name(stop))])


def _resume(fits, folder, stop):
    """A failure before the first update may leave nothing to resume from, and the run then begins again."""
    path, name = folder / f"{_name(stop)}.ckpt", f"{_name(stop)} resumed"
    rescued = list(folder.glob(f"{_name(stop)} rescued/*.ckpt"))
    options = {"rescue_dir": rescued[0].parent} if rescued else {"ckpt_path": path if path.exists() else None}
    with notices() as told:
        state, _ = fits(name, **options)
    return state, bool(rescued) or path.exists(), told


def _compare(folder, stop, expected, state, was_saved, told):
    unbroken = {(kind, key): value for kind, key, value in Record(folder / "unbroken").read()}
    first = Record(folder / ("saving" if stop.way == "checkpoint" else _name(stop))).read()
    second = Record(folder / f"{_name(stop)} resumed").read()
    batches = [[key for kind, key, _ in record if kind == "samples"] for record in (first, second)]
    if not was_saved and len(batches[0]) > 3:
        yield "nothing was saved"
    if stop.way != "checkpoint" and len(repeated := set(batches[0]) & set(batches[1])) > 5:
        yield f"the batches {sorted(repeated)} were repeated"
    if wrong := [name for name in expected if not torch.allclose(state[name], expected[name], rtol=0, atol=1e-9)]:
        yield f"{wrong} differ"
    # Without `rescue_dir`, a failed rank takes its Metrics' states along, and the notice must then name them.
    lost = "what the other ranks had given to self." in " ".join(told)
    found = {(kind, key): value for kind, key, value in (*first, *second)}
    if (stop.way, stop.rank) == ("kill", 0):  # It takes along the rows that it had yet to give to the loggers.
        found = {**{key: value for key, value in unbroken.items() if key[0] == "logged"}, **found}
    wrong = [
        key
        for kind, key in unbroken.keys() | found.keys()
        if not _is_close(found.get((kind, key)), unbroken.get((kind, key))) and not (lost and key.startswith("metric"))
    ]
    if wrong:
        yield f"the samples or values {sorted(wrong)[:8]} differ"


def _is_close(found, expected):
    if isinstance(found, float) and isinstance(expected, float):
        return abs(found - expected) <= 1e-5 * max(1, abs(expected))
    return found == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=1, help="how many calls of each hook to stop at")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--only", help="a part of the hooks' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    rounds, failures = Counter(), 0
    for way in options.ways:
        for recipe in options.recipes:
            count, problems = sweep(recipe, way, options.seed, options.each, only=options.only)
            rounds[way] += count
            failures += len(problems)
            print(*problems, f"{way}, {recipe}: {count} rounds", sep="\n", flush=True)
    print(f"{rounds.total()} rounds ({', '.join(f'{n} by {way}' for way, n in rounds.items())}), {failures} faults")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
