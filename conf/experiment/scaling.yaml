# @package _global_
# Throughput as replicas are added, at one global batch size.
batch_size: 96

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: ddp,dp
      replicas: 1,2,4
