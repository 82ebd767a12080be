"""The calls of a Fabric loop, turned into calls of the engine."""
