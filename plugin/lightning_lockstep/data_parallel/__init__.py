"""Running a module's forward call on several devices of one process: scatter, replicate, run in threads, gather."""
