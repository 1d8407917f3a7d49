"""Internal: the HTTP routes."""
