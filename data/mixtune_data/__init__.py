"""Internal: files -> rows -> examples -> mix -> batches, and the Ray Data streams that run them."""
