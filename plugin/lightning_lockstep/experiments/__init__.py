"""The `lockstep` command: models, data sets, measuring, reports and the benchmark."""
