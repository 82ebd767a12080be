"""Modules that live on a parameter server, reached through torch.distributed.rpc and Distributed Autograd.

A *trainer* is a rank that runs the Trainer. It holds a `Placement`, which swaps the remote weights for `RemoteTensor`s,
and a `Client`, which sends requests to the server's `Host`. Its `SplitOptimizer` has the server's `Updater` step along
with it. Rank 0 also holds a `ControlConnection` to the server, which the job's watchdog looks after.

`wire` starts and ends RPC. A call's arguments and results travel through `boundary`, and whole tables through `bulk`.
"""
