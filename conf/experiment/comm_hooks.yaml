# @package _global_
# What compressing the gradients gains, and what it does to the loss.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      comm_hook: none,fp16,bf16,powersgd
