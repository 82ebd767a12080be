_target_: lightning_lockstep.DataParallelStrategy
output_device: -1
