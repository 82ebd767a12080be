_target_: lightning_lockstep.experiments.data.Idx
path: null # a folder with the four files of MNIST or Fashion-MNIST
