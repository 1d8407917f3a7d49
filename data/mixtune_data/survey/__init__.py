"""Internal: what is learned about the data before step 1: counts, held-out rows, sizes and problems."""
