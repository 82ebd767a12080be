_target_: lightning_lockstep.experiments.data.Digits
