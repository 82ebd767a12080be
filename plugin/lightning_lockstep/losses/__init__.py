"""One process's loss and gradient, from a step that each rank has run unchanged on its own samples.

Take `(errors * mask).sum() / mask.sum()`. The mean of the ranks' quotients is not one process's. The two sums must be
added up over the ranks first, and divided then. This package does that in general:

1. `recording` sees each call that the step makes to torch, and gives its result one of the `tags`, by the `rules`.
2. `errors * mask` is tagged as *rows*, since it has an axis of this rank's samples. Each `.sum()` is a *reduction* over
   that axis. The reductions, and the few operations that lead from them to the loss, are the loss's *tail*. The
   reductions and any constants are the tail's *leaves*.
3. `replay` cuts the tail into *terms* at its outer additions. It sends their leaves in a record, *joins* the ranks'
   values of each, and runs the operations again on the results.

A term that cannot be followed *counts by samples*: the ranks' values are averaged, each weighted by its number of
samples, and the user gets one of the `remarks`. `guesses` has what cannot be known for sure. The rest of Lockstep uses
the package through `step_loss`.
"""
