"""Lightning's hooks, turned into calls of the engine. All use of its private API is here."""
