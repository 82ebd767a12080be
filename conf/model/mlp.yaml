_target_: lightning_lockstep.experiments.models.Classifier
lr: 0.001
weight_decay: 0.01
network:
  _target_: lightning_lockstep.experiments.models.MLP
  hidden: [512, 512]
