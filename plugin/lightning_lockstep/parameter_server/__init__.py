"""Modules that live on a parameter server, reached through torch.distributed.rpc and Distributed Autograd.

A trainer holds a `Placement`, which swaps the remote weights for `RemoteTensor`s, and a `Client`, which speaks to the
server's `Host`. Rank 0 also holds a `ControlConnection` to the server, which the job's watchdog looks after.
"""
