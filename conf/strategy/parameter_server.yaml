_target_: lightning_lockstep.ParameterServerStrategy
remote: ${oc.select:model.tables,[network.head]}
split_batches: true
transport: auto
start_method: auto
unused_parameters: report
on_nonfinite: raise
on_drift: raise
