hook:
  _target_: hydra.utils.get_method
  path: torch.distributed.algorithms.ddp_comm_hooks.default_hooks.bf16_compress_hook
