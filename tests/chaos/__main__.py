"""Inject faults at random ranks and moments. Exits with 1 if any round went wrong. Needs Linux.

Each round starts 2 or 3 CPU ranks, with a random transport and way of starting. It fails on a hang, an orphan, a leaked
segment, an unreadable checkpoint, a wrong exit code, a stop after more than 10 s, or last lines without the cause.
"""

import argparse
import gc
import multiprocessing
import os
import pickle
import statistics
import sys
import warnings
from collections import defaultdict
from multiprocessing.connection import wait

import torch._dynamo  # noqa: F401  (the first optimizer imports it, which every round would pay for)

from tests.chaos.plans import STARTS, draw_plans
from tests.chaos.rounds import play


def play_all(numbered_plans, at_once):
    """Yield each round's number and verdict. This process computes nothing, so forking it is safe."""
    waiting, running = list(numbered_plans), {}
    while waiting or running:
        while waiting and len(running) < at_once:
            number, plan = waiting.pop(0)
            reader, writer = multiprocessing.Pipe(duplex=False)
            sys.stdout.flush()
            if (pid := os.fork()) == 0:
                try:
                    writer.send_bytes(pickle.dumps(play(plan)))
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)
            writer.close()
            running[reader] = (number, pid)
        for reader in wait(list(running)):
            number, pid = running.pop(reader)
            with reader:
                verdict = pickle.loads(reader.recv_bytes())
            os.waitpid(pid, 0)
            yield number, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", metavar="ROUND", help="replay these rounds")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS), help="ways of starting ranks")
    parser.add_argument("--at-once", type=int, default=2, help="rounds that run side by side")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")
    gc.freeze()  # a forked rank's first collection would otherwise copy every page of the imports

    plans = enumerate(draw_plans(options.rounds, options.seed, options.starts))
    times_s, failures = defaultdict(list), 0
    for number, verdict in play_all([p for p in plans if not options.only or p[0] in options.only], options.at_once):
        times_s[verdict.plan.fault].append(verdict.stop_s)
        if verdict.problems:
            failures += 1
            print(f"Round {number}: {'; '.join(verdict.problems)}\n{verdict.plan}\n{verdict.log[-3000:]}\n")
    print(f"{'fault':<16}{'rounds':>7}{'median s':>10}{'worst s':>9}   (from the fault until no process is left)")
    for fault, times in sorted(times_s.items()):
        print(f"{fault:<16}{len(times):>7}{statistics.median(times):>10.1f}{max(times):>9.1f}")
    print(f"{sum(map(len, times_s.values()))} rounds, {failures} went wrong")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
