"""The collectives that the user's own code makes, padding for them, and `gather`."""
