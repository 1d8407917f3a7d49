"""Internal: the tensors of a checkpoint."""
