"""Modules that live on a parameter server."""
