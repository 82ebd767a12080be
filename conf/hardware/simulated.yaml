# Memory per device on any machine, and no timing.
accelerator: simulated
