_target_: lightning_lockstep.LockstepStrategy
split_batches: true
transport: auto
start_method: auto
shard_optimizer: auto
unused_parameters: report
on_nonfinite: raise
on_drift: raise
balance_by: null # the data set's attribute or column that has its samples' lengths
batch_cost: padded # or sum
print_step_times: false
ddp_comm_hook: ${oc.select:comm_hook.hook,null}
ddp_comm_state: ${oc.select:comm_hook.state,null}
