"""One process's loss and gradient, from a step that each rank has run unchanged on its own samples.

While the step runs, `recorder` passes its calls of torch to a `tape`. The tape follows the batch's `rows` up to each
reduction over the batch, and from there on records the few operations that lead to a value, its `tail`. `formula`
writes a tail down as terms, `values` sends their reductions in a record, and `joining` replays them on the totals.
"""
