"""The sharded update, and the hooks by which an optimizer runs it."""
