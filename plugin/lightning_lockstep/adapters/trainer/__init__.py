"""The adapter for `Trainer`, with a file for each loop that it changes."""
