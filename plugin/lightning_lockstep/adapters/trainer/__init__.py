"""The adapter for `Trainer`, with a subclass for each of its loops."""
