# @package _global_
# Throughput as the global batch grows.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: ddp,dp
      batch_size: 32,64,128
