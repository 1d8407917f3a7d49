"""Internal: the service's database, on SQLite or PostgreSQL."""
