"""Buckets, the reducer, communication hooks and the sharded update."""
