"""Internal: the queue and the reconciler, and what they need of Ray."""
