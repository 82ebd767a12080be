"""Ranks for callers that cannot be run again: a notebook, a Hydra sweep, a REPL, a test.

The caller pickles the work and its process state. A warm interpreter, which has imported torch and Lightning and done
nothing else, forks one rank for each environment. The caller itself is never forked, since a fork after threaded work
or CUDA use hangs.
"""

from lightning_lockstep.launch.fresh.start import replenish, start_ranks, warm_up

__all__ = ["replenish", "start_ranks", "warm_up"]
