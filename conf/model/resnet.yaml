_target_: lightning_lockstep.experiments.models.Classifier
lr: 0.003
weight_decay: 0.01
network:
  _target_: lightning_lockstep.experiments.models.ResNet
  width: 16
  blocks: 1
