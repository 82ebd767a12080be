"""Which rank gets which samples, and where an epoch resumes.

A loader either has a sampler, or is a *stream*, which is any other iterable. A *pass* is one iteration over a loader.
A rank that has no samples in a step *stands in*: it runs the step on a borrowed batch, which counts for nothing.

- `partition` has the arithmetic: a `Rule` makes steps of batches, and a `BatchPlan` has each rank's count in one step.
- `loaders` copies a user's loader, and gives the copy a `Shard` in its sampler's place. `batching`, `repeats` and
  `same_data` compare the ranks' loaders. `walks` serves a hook that iterates over the copy by itself.
- `readers` has the base of what a loop iterates over, which yields as many steps on every rank.
  - `sampler_reader` makes an `EpochPlan` for each pass. That gets its steps from a `SharedOrder`, which sends what an
    `Order` reads from the sampler. `order_notes` and `remainder` let a checkpoint resume that order.
  - `stream_reader` reads a stream, which `stateful_source` and `hugging_face` resume. `partitioned_stream` checks that
    rank 0's stream has all samples, where it alone is read.
- `balancing`, `lengths` and `division` are `balance_by`.
- `history`, `row_readings` and `data_order` put the ranks' outputs back into the data's order.
- `random_streams` keeps a common and an own stream of random numbers, and `randomness` saves and restores RNG states.
- `structures`, `rows`, `columns`, `counting` and `indices` take batches apart, and count their samples.
"""
