"""Weighting the ranks' losses, so that their gradient and their value are one process's."""
