"""One process's loss and gradient, from a step that each rank has run unchanged on its own samples.

`recording` sees the step's calls of torch, and gives each result one of the `tags` by the `rules`. Those follow the
batch's rows up to each reduction over the batch, and from there record the few operations that lead to a value, its
*tail*. `replay` sends the reductions in a record, and runs the tail again on the ranks' totals. `guesses` has what
cannot be known for sure. The rest of Lockstep asks `step_loss`.
"""
