"""The sharded optimizer step, the hooks by which an optimizer runs it, and the check that replicas stay equal."""
