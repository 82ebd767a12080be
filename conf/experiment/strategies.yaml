# @package _global_
# Every strategy, beside one device.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: single,lightning_ddp,ddp,dp,dp_output,parameter_server
