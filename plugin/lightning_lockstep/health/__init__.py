"""The watchdog, signals and first causes."""
