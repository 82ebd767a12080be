_target_: lightning.pytorch.strategies.DDPStrategy
find_unused_parameters: false
ddp_comm_hook: ${oc.select:comm_hook.hook,null}
ddp_comm_state: ${oc.select:comm_hook.state,null}
