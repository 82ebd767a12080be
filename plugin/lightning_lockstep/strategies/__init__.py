"""The Strategy classes, which wire the other packages into Lightning."""
