"""Internal: from bytes to rows, and from a row to the text or conversation that it holds."""
