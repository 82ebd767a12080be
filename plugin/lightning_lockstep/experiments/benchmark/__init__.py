"""Lockstep against its peers on this machine: `python -m lightning_lockstep.experiments.benchmark`."""
