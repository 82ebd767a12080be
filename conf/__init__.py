"""The Hydra configs, importable as `pkg://lightning_lockstep.conf`."""
