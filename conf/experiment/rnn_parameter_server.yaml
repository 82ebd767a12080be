# @package _global_
# An LSTM language model with its embedding and decoder on a parameter server. Give your own text with data.path.
defaults:
  - override /strategy: parameter_server
  - override /model: lstm
  - override /data: text

data:
  context: 32
  lines: false
trainer:
  max_epochs: 1
