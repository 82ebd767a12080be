# @package _global_
# Memory per device when outputs are large, and the largest batch within a budget.
defaults:
  - large_output
  - _self_

replicas: 4
memory_budget: 128MB

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: ddp,dp,dp_output
