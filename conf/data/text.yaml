_target_: lightning_lockstep.experiments.data.Text
path: null # without a file, the help topics that come with Python
encoding: utf-8
unit: character # or word
context: 64
max_vocabulary: 8192
