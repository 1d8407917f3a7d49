"""Internal: one optimizer step over all workers, through DeepSpeed."""
