"""Jobs on a real SLURM. `nox -s slurm` runs them."""
