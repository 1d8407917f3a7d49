"""Internal: attention over a sequence that is split between workers."""
