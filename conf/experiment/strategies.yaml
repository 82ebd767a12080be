# @package _global_
# Every data-parallel strategy, beside one device.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: single,lightning_ddp,ddp,dp,dp_output
