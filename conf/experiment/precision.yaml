# @package _global_
# Full precision beside mixed.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      trainer.precision: 32-true,bf16-mixed
