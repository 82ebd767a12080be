"""Keeping torchmetrics Metrics at one process's values, under the Trainer and under Fabric alike."""
