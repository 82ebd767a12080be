"""Every use of Lightning's private API, each with its reason."""
