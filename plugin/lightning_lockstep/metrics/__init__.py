"""Merging the ranks' states of torchmetrics Metrics, and putting their predictions in order."""
