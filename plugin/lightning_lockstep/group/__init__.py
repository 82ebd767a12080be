"""The process group's life cycle, the agreement, transports and the watchdog."""
