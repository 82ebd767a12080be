_target_: lightning_lockstep.DataParallelStrategy
measure_busy: true # costs a little speed
print_step_times: false
