"""Seeing the calls that a step makes to torch, and keeping the tags of their results."""
