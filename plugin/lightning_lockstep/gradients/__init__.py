"""Averaging gradients in buckets, and keeping the replicas' buffers equal."""
