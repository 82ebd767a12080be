"""How the ranks communicate.

- `agreement` gathers any small value from all ranks, over one of the `links`.
- `records` adds up the numbers that the ranks exchange in every step.
- `transport`, `shared_transport` and `transient_sum` sum the gradients.
- `interception` sees the calls that the user's own code makes to torch.distributed.
"""
