defaults:
  - _self_
  - strategy: ddp
  - model: mlp
  - data: digits
  - hardware: auto
  - trainer: default
  - optional epochs@trainer: ${data}
  - comm_hook: none
  - experiment: null

replicas: 2 # devices that compute; dp_output takes one more
batch_size: 64 # of all replicas together
data_divides_batch: false # true if your DataModule divides its batch_size by the world size
seed: 0
ckpt_path: null # resume from this checkpoint, or just test it if its run had ended
warmup_steps: 10 # left out of the timing
memory_budget: null # for one device, as in 256MB: find the largest batch that fits
simulate_memory: true # in a sweep on CPUs, take memory per device from simulated devices
monitor: null # the logged metric by which jobs are ranked; by default a checkpoint's, or a validation loss
monitor_mode: null # min or max; by default the callback's, or a guess from the name
verify: null # if true, first check that N ranks match one process on this module

hydra:
  job:
    name: lockstep
  callbacks:
    report:
      _target_: lightning_lockstep.experiments.sweep.ReportCallback
  help:
    app_name: lockstep
    header: |
      Train one model under several strategies, and see which to use.

        lockstep strategy=ddp                   one job
        lockstep -m strategy=ddp,dp,dp_output   a comparison, with a report
