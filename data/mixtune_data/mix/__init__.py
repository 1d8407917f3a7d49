"""Internal: the order of each source, and the mixing of sources into batches. Imports neither Ray nor torch."""
