# @package _global_
# Lines of unequal length, with each batch divided among the ranks by count and by work.
defaults:
  - override /model: transformer
  - override /data: text

batch_size: 16
simulate_memory: false
data:
  context: 512
trainer:
  max_epochs: 1
  limit_train_batches: 60
  limit_test_batches: 5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: lightning_ddp,ddp,balanced
