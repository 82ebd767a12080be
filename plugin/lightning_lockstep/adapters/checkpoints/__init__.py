"""Writing and loading checkpoints, and resuming a fit from one."""
