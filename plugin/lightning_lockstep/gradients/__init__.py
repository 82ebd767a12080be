"""Keeping the ranks' replicas equal: their gradients, their buffers and the weights that they start from.

A *round* is one backward whose gradients are summed over the ranks. *Flags* are bytes with an entry for each parameter.
A *stand-in* is a rank that has no samples in a batch, and runs the step on a copy of another rank's. The engine's
`Replica` puts the parts together.

- Gradients. Start at `rounds`, which takes the `reducer` through a round. The reducer hears from `arrivals` of each
  gradient, and sums it in one of the `buckets`, through one of the user's `comm_hooks` if there is one. `sparse`
  gradients travel apart. `nonfinite` and `unused` check the result, and `failures` deals with a backward that raised.
  `accumulated` averages the gradients of an unfinished accumulation window for a checkpoint.
- Weights. `replication` copies rank 0's, `membership` finds those that are added later, and `drift` has the checksums
  that compare them. `max_norm` shares the rows that an embedding changes in its forward.
- Buffers. `buffers` copies one rank's after each batch. BatchNorm's are pooled instead, by `running_statistics` with
  the help of `batch_norm_layers` and `batch_norm_pooling`.
- `sync_batchnorm=True`. `batch_norm` is its forward on the CPU and `fused_batch_norm` on a GPU, where `backward_calls`
  keeps its collectives in one order with the buckets.
"""
