_target_: lightning_lockstep.experiments.data.Text
path: null # without a file, the help topics that come with Python
encoding: utf-8
unit: character # or word
context: 64 # the most tokens in a sample
lines: null # true: a sample for each line, padded by batch; false: equal sequences. By default, true without a file
max_vocabulary: 8192
