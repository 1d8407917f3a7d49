"""Internal: from a text or conversation to token ids and a loss mask. Imports no torch."""
