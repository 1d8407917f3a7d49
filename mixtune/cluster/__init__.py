"""Internal: starting a Ray of our own, and asking a cluster what it has."""
