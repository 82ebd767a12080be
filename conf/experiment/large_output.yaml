# @package _global_
# A small language model with a large vocabulary: its outputs take most of the memory.
defaults:
  - override /model: transformer
  - override /data: text

batch_size: 48
data:
  unit: word
  context: 32
  lines: false
model:
  network:
    vocabulary: 8192
    width: 96
    layers: 4
trainer:
  max_epochs: 1
  limit_train_batches: 12
  limit_test_batches: 2
