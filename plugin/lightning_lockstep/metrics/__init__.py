"""Merging logged values and predictions."""
