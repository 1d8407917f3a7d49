"""Internal: the `mixtune` command."""
