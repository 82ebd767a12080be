_target_: lightning_lockstep.DataParallelStrategy
output_device: -1
measure_busy: true # costs a little speed
print_step_times: false
