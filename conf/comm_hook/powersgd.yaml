hook:
  _target_: hydra.utils.get_method
  path: torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook.powerSGD_hook
state:
  _target_: torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook.PowerSGDState
  process_group: null
  matrix_approximation_rank: 4
  start_powerSGD_iter: 10
