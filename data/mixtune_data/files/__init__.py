"""Internal: which files a source names, and their bytes."""
