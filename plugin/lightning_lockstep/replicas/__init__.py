"""Scatter, replicate, run in threads, gather."""
