hook:
  _target_: hydra.utils.get_method
  path: torch.distributed.algorithms.ddp_comm_hooks.default_hooks.fp16_compress_hook
