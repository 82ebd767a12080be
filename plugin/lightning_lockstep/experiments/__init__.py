"""The `lockstep` command: models, data sets, measuring, reports and the benchmark.

Hydra calls `app` once for each job. `run` makes a `Job` of the config, has `train` fit it, and leaves a `Result` in the
job's folder. When a `sweep` ends, `report` compares the results.
"""
