"""Internal: the losses that a source can be trained with, one a file."""
