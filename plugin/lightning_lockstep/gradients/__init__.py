"""Buckets, the reducer, weighting and communication hooks."""
